// Depthwise convolution and the pools on a GPU, for a small window with one or two axes.
//
// The axes are as in window.cl. Neighbouring work items have neighbouring channels, LANES each, so
// that their loads and stores coalesce. The input's vectors are WHOLE, or have one lane.
// A work item has PIXELS outputs along x, and loads each
// input that they share once. They lie a dilation apart, since only such outputs share inputs.
//
// MODE                one of those below
// WINDOW_X, WINDOW_Y  the taps
// STRIDE_X            the stride along x

#include "ops/outputs.cl"

#define WEIGHTED 0
#define SUM 1
#define MEAN 2
#define MAXIMUM 3

#define SPAN ((PIXELS - 1) * STRIDE_X + WINDOW_X)  // The inputs of a work item in one line.
#define NOTHING ((values)(MODE == MAXIMUM ? LOWEST : (VALUE)0))

// How many taps of a window from `start` on are within low..high.
INLINE int taps_within(int start, int taps, int dilation, int low, int high)
{
    int count = 0;
    for (int k = 0; k < taps; k++, start += dilation)
        count += start >= low && start < high;
    return count;
}

// `tiles` is `shape` in work items. A mean divides by the taps that are within `low` and `high`.
kernel void slide_tiles(TENSOR(x), TENSOR(w), int tap_stride, int4 size, int4 stride, int4 dilation,
                        int4 padding, int4 low, int4 high, int8 tiles, int items, int8 shape,
                        FUSED_PARAMETERS)
{
    const uint item = work_id(0);
    if (item >= items)
        return;
    const int i = item % tiles.s0 * LANES, count = LANES == 1 ? 1 : LESSER(shape.s0 - i, LANES);
    int8 at = position(item / tiles.s0, tiles);
    at.s1 += (uint)at.s1 / dilation.x * dilation.x * (PIXELS - 1);
    const int left = at.s1 * STRIDE_X - padding.x, top = at.s2 * stride.y - padding.y;
    const int image = OFFSET(x, i, ((int8)(0, left, 0, 0, at.hi))), weights = OFFSET(w, i, at);

    values result[PIXELS];
    EACH(p, PIXELS) result[p] = NOTHING;
#pragma unroll 1
    for (int ky = 0, y = top; ky < WINDOW_Y; ky++, y += dilation.y) {
        if ((uint)y >= size.y)
            continue;
        values samples[SPAN];
        EACH(k, SPAN) {
            const int from = image + y * x_strides.s2 + k * dilation.x * x_strides.s1;
            samples[k] = (uint)(left + k * dilation.x) < size.x ? LOAD(x, from, 1, LANES) : NOTHING;
        }
        EACH(kx, WINDOW_X) {
#if MODE == WEIGHTED
            const values weight = LOAD(w, weights + (ky * WINDOW_X + kx) * tap_stride, 1, LANES);
#endif
            EACH(p, PIXELS) {
                const values sample = samples[p * STRIDE_X + kx];
#if MODE == WEIGHTED
                result[p] += sample * weight;
#elif MODE == MAXIMUM
                result[p] = LARGER(sample, result[p]) ? sample : result[p];
#else
                result[p] += sample;
#endif
            }
        }
    }

    // The results move up in turn, so that one copy of the fused operators serves them all.
#pragma unroll 1
    for (int done = 0; done < PIXELS && at.s1 < shape.s1; done++, at.s1 += dilation.x) {
#if MODE == MEAN
        const int start = at.s1 * STRIDE_X - padding.x;
        const int taps = taps_within(start, WINDOW_X, dilation.x, low.x, high.x)
                         * taps_within(top, WINDOW_Y, dilation.y, low.y, high.y);
        result[0] /= (VALUE)GREATER(taps, 1);
#endif
        FINISH(result[0], i, at, count);
        EACH(p, PIXELS - 1) result[p] = result[p + 1];
    }
}
