// The plan of a launch, as clbridge/preprocess/resize.py packs it into a buffer.

#include "preprocess/tensor_write.cl"

// On a GPU, an axis has a result for every pixel of the tensor, even for those of the padding.
typedef struct {
    int count;    // Taps for each result.
    int length;   // Results, padded with copies of the last to a multiple of 16.
    int start;    // Where `length` positions of first taps are, in words from the plan's start.
    int weights;  // Likewise for `count` rows of `length` weights.
} axis;

typedef struct {
    int frame_width, width, height, transposed;
    rectangle content;
    decoding decode;
    encoding encode;
    axis x, y;
} plan;

INLINE global const int *starts(global const plan *p, axis a)
{
    return (global const int *)p + a.start;
}

INLINE global const float *weights(global const plan *p, axis a)
{
    return (global const float *)p + a.weights;
}

#define PLAN_PARAMETERS \
    global const plan *restrict table, global uchar *restrict out_data, long out_offset, \
    FRAME_PARAMETERS

#define OPEN_PLAN(p, f, c)                            \
    global const plan *p = table;                     \
    const frame f = FRAME(p->frame_width, p->decode); \
    canvas c = {FIRST(element, out), p->width, p->height, p->content, p->transposed, p->encode}
