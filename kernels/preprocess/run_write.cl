// Writing a run of neighbouring pixels into a model's input on a GPU, with wide stores.
//
// RUN         the pixels of a row that a work item makes; it divides the tensor's width
// TRANSPOSED  as in the canvas, if RUN is more than 1

#include "preprocess/tensor_write.cl"

#ifndef RUN  // Programs without runs need neither macro.
#define RUN 1
#define TRANSPOSED 0
#endif

#if LANES == 1

// The run of the work item in column `work_id(0)` starts at pixel `work_id(0) * RUN`. Where runs
// cannot be written, its pixels are spread along the row instead, so that narrow stores coalesce.
#define FOR_EACH_PIXEL(x, c) \
    _Pragma("unroll 1") for (int n = 0, x = work_id(0); n < RUN; n++, x += (c)->width / RUN)

INLINE bool has_pixels(const canvas *c)
{
    return work_id(0) < c->width / RUN && work_id(1) < c->height;
}

#define ELEMENT_BYTES (ELEMENT == 0 ? 4 : ELEMENT == 1 ? 2 : 1)

// Runs need the frame's pixels aligned too, so that no test comes between their loads.
INLINE bool writes_runs(const frame *f, const canvas *c)
{
    return RUN > 1 && is_aligned((global uchar *)c->data, 0, RUN * ELEMENT_BYTES)
           && has_aligned_pixels(f);
}

// Whether any of the `count` pixels from (x, y) on is not padding.
INLINE bool shows_content(const canvas *c, int x, int y, int count)
{
    const rectangle r = c->content;
    return (x + count > r.left) & (x < r.left + r.width) & (y >= r.top) & (y < r.top + r.height);
}

INLINE uint bits_of(elements value)
{
#if ELEMENT == 0
    return as_uint(value);
#elif ELEMENT == 1
    return to_half(value);
#else
    return value;
#endif
}

// Finishes and writes the run from pixel (x, y) on. It ignores the values that fall on padding.
INLINE void write_run(const frame *f, const canvas *c, int x, int y, const colour values[RUN])
{
    const pixels pad = padding(c);
    uint bits[3 * RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        const pixels p = finish(f, c, values[i]);
        const bool shown = shows_content(c, x + i, y, 1);
        const int at = INTERLEAVED ? 3 * i : i, apart = INTERLEAVED ? 1 : RUN;
        bits[at] = bits_of(shown ? p.c0 : pad.c0);
        bits[at + apart] = bits_of(shown ? p.c1 : pad.c1);
        bits[at + 2 * apart] = bits_of(shown ? p.c2 : pad.c2);
    }
    const int step = INTERLEAVED ? CHANNELS : 1;
    global element *out = c->data + ((long)y * c->width + x) * step;
#pragma unroll
    for (int k = 0; k < CHANNELS / step; k++)
        store_run((global uchar *)(out + k * (long)c->width * c->height), bits + k * RUN,
                  RUN * step, ELEMENT_BYTES);
}

#endif
