// Masks at the frame's size, straight from logits: the resized logits are never stored.
//
// RESIZE  0 if a pixel of the mask is a pixel of the logits

#include "postprocess/boxes.cl"
#include "postprocess/picture.cl"

// How the frame's axes fall on the logits', as (x, y) pairs. The logits are [batch, channel, y, x]
// with y and x as the frame has them.
#define MAPPING_PARAMETERS \
    float4 map_affine, int4 map_bounds, int4 map_covered, int map_length, int map_windows
#define MAPPING                                                                                  \
    {map_affine.lo, map_affine.hi, map_bounds.lo, map_bounds.hi, map_covered.lo, map_covered.hi, \
     map_length, map_windows}

typedef struct {
    float2 scale, shift;  // From a pixel's index to a position among the logits.
    int2 low, high;       // The logits that show the frame; the rest is padding.
    int2 begin, end;      // The pixels that the logits cover.
    int length, windows;  // For read_columns().
} mapping;

typedef struct {
    integer left, right;
    real across;
    int2 first;
    int top, bottom;
    float down;
} corners;

INLINE corners find_corners(const mapping *m, int x, int y)
{
    const real u = limit(to_real(x + LANE_IDS) * m->scale.x + m->shift.x, m->low.x, m->high.x);
    const float v = clamp(y * m->scale.y + m->shift.y, (float)m->low.y, (float)m->high.y);
    const integer left = to_integer(u);
    const int top = (int)v;
    return (corners){left, LESSER(left + 1, m->high.x), u - to_real(left), lowest_of_halves(left),
                     top, LESSER(top + 1, m->high.y), v - top};
}

// A weight of zero must not let an infinite neighbour through, nor rounding move a flat area.
INLINE real between(real a, real b, real share)
{
    return share > 0.0f && a != b ? a * (1.0f - share) + b * share : a;
}

INLINE real logit_row(view logits, const mapping *m, const corners *c, global const uchar *row)
{
    const long stride = logits.strides.s3;
    return between(
        read_columns(row, stride, logits.kind, m->length, c->left, c->first, m->windows),
        read_columns(row, stride, logits.kind, m->length, c->right, c->first, m->windows),
        c->across);
}

INLINE real logit(view logits, const mapping *m, const corners *c, int image, int channel, int x,
                  int y)
{
#if RESIZE
    return between(logit_row(logits, m, c, address(logits, image, channel, c->top, 0)),
                   logit_row(logits, m, c, address(logits, image, channel, c->bottom, 0)),
                   (real)c->down);
#else
    return read_run(address(logits, image, channel, y, x), logits.strides.s3, logits.kind,
                    m->end.x - x);
#endif
}

// The index of the highest logit: a byte, or with `wide` an int. 0 where no logits cover.
kernel void class_map(OUTPUT(out), int width, int height, VIEW(logits), int first_image,
                      int channels, MAPPING_PARAMETERS, int wide)
{
    OPEN_VIEW(logits);
    const mapping m = MAPPING;
    const int y = work_id(1), image = first_image + get_global_id(2);
    if (y >= height)
        return;
    FOR_EACH_RUN(x, width) {
        integer index = 0;
        if (y >= m.begin.y && y < m.end.y) {
            const corners c = find_corners(&m, x, y);
            real best = -INFINITY;
            for (int channel = 0; channel < channels; channel++)
                keep_best(logit(logits, &m, &c, image, channel, x, y), (integer)channel, &best,
                          &index);
            index = (x + LANE_IDS >= m.begin.x) & (x + LANE_IDS < m.end.x) ? index : 0;
        }
        const long at = ((long)image * height + y) * width + x;
        if (wide) {
            int lanes[LANES];
            store_lanes(index, lanes);
            for (int i = 0; i < LESSER(width - x, LANES); i++)
                FIRST(int, out)[at + i] = lanes[i];
        } else {
            write_bytes(FIRST(uchar, out) + at, 1, 0, width - x, index);
        }
    }
}

// For a model that gives the classes themselves. 0 where they do not cover.
kernel void nearest_class(OUTPUT(out), int width, int height, VIEW(logits), int first_image,
                          int channels, MAPPING_PARAMETERS)
{
    OPEN_VIEW(logits);
    const mapping m = MAPPING;
    const int2 pixel = (int2)(work_id(0), work_id(1));
    const int image = first_image + get_global_id(2);
    if (pixel.x >= width || pixel.y >= height)
        return;
    const float2 position = convert_float2(pixel) * m.scale + m.shift;
    const int2 at = clamp(convert_int2_rtn(position + 0.5f), m.low, m.high);
    const bool covered = all(pixel >= m.begin) && all(pixel < m.end);
    FIRST(int, out)[((long)image * height + pixel.y) * width + pixel.x] =
        covered ? convert_int_sat(read_at(logits, image, 0, at.y, at.x)) : 0;
}

// 1 where a channel's logit is above the threshold. With `boxes`, only inside that channel's box;
// with `counts`, only in the first so many channels.
kernel void threshold_mask(OUTPUT(out), int width, int height, VIEW(logits), int first_image,
                           int channels, MAPPING_PARAMETERS, float threshold, VIEW(boxes),
                           VIEW(counts))
{
    OPEN_VIEW(logits);
    OPEN_VIEW(boxes);
    OPEN_VIEW(counts);
    const mapping m = MAPPING;
    const int y = work_id(1), channel = get_global_id(2) % channels;
    const int image = first_image + get_global_id(2) / channels;
    if (y >= height)
        return;

    float left = m.begin.x, right = m.end.x;
    bool used = y >= m.begin.y && y < m.end.y;
    used = used && (!present(counts) || channel < read_at(counts, image, 0, 0, 0));
    if (used && present(boxes)) {
        const float4 box = read_box(boxes, XYXY, image, channel);
        used = box.x < box.z && y >= box.y && y < box.w;
        left = GREATER(box.x, left);
        right = LESSER(box.z, right);
    }
    FOR_EACH_RUN(x, width) {
        integer inside = 0;
        if (used && x + LANES > left && x < right) {
            const corners c = find_corners(&m, x, y);
            const real column = to_real(x + LANE_IDS),
                       value = logit(logits, &m, &c, image, channel, x, y);
            inside = select((integer)0, (integer)1,
                            (value > threshold) & (column >= left) & (column < right));
        }
        const long at = (((long)image * channels + channel) * height + y) * width + x;
        write_bytes(FIRST(uchar, out) + at, 1, 0, width - x, inside);
    }
}

// Each detection's logits, at the prototypes' size: their sum, weighted by its coefficients.
kernel void combine(global float *out, int width, int height, VIEW(prototypes), int depth,
                    VIEW(coefficients), int detections, VIEW(counts))
{
    OPEN_VIEW(prototypes);
    OPEN_VIEW(coefficients);
    OPEN_VIEW(counts);
    const int y = work_id(1), image = get_global_id(2) / detections,
              n = get_global_id(2) % detections;
    if (y >= height || (present(counts) && n >= read_at(counts, image, 0, 0, 0)))
        return;
    FOR_EACH_RUN(x, width) {
        real sum = 0.0f;
        for (int k = 0; k < depth; k++)
            sum += read_at(coefficients, image, n, k, 0)
                   * read_run(address(prototypes, image, k, y, x), prototypes.strides.s3,
                              prototypes.kind, width - x);
        float lanes[LANES];
        store_lanes(sum, lanes);
        for (int i = 0; i < LESSER(width - x, LANES); i++)
            out[((long)get_global_id(2) * height + y) * width + x + i] = lanes[i];
    }
}
