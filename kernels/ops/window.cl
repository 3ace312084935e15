// A window that slides over each channel by itself: depthwise convolution, and the pools.
//
// The axes are the channels, x, y, z, the batch, and the outputs that each channel has. A work item
// keeps TILE neighbours along x in registers, so `shape` counts tiles there, and `width` outputs.
//
// MODE   one of those below. INDEX gives the place of the maximum, by `index_strides`
// DENSE  whether the channels lie side by side, and fill the lanes
// LONG   whether a sum has so many terms that it must be made in parts, to round less

#include "ops/outputs.cl"

#define WEIGHTED 0
#define SUM 1
#define MEAN 2
#define MAXIMUM 3
#define INDEX 4

#define PART 512  // The terms of a part, and the parts of a set.

#define EACH_PIXEL(p) _Pragma("unroll") for (int p = 0; p < TILE; p++)

// How many taps of a window from `start` on are within low..high.
INLINE int taps_within(int start, int taps, int dilation, int low, int high)
{
    const int skipped = (GREATER(low - start, 0) + dilation - 1) / dilation;
    return GREATER(LESSER(taps, (high - start + dilation - 1) / dilation) - skipped, 0);
}

// A mean divides by the taps that are within `low` and `high`.
#define TAPS(a, start) taps_within(start, window.a, dilation.a, low.a, high.a)

#if SLIDE_PLANES

// For a CPU and few channels. The first two axes change places, so the lanes run along x.
//
// STEP   the distance between the inputs of neighbouring outputs, if that is 1 or 2, or else 0
// WIDTH  the taps along x, if they are few, or else 0
KERNEL void slide_planes(TENSOR(x), TENSOR(w), int tap_stride, int4 size, int4 window, int4 stride,
                         int4 dilation, int4 padding, int4 low, int4 high, OUTPUTS)
{
    const int step = STEP ? STEP : stride.x * x_strides.s0;
    const values absent = MODE == MAXIMUM ? LOWEST : 0;
    FOR_EACH_OUTPUT(i, at, count) {
        const int3 corner = (int3)(i, at.s23) * stride.xyz - padding.xyz;
        const integer columns = corner.x + LANE_IDS * stride.x;
        const int last = corner.x + (LANES - 1) * stride.x;
        const int image = offset_at(x_strides, (int8)(0, at.s1, 0, 0, at.hi));
        const int weights = offset_at(w_strides, at);
        values result = absent;

        ROLLED for (int kz = 0, z = corner.z; kz < window.z; kz++, z += dilation.z)
        ROLLED for (int ky = 0, y = corner.y; ky < window.y; ky++, y += dilation.y) {
            if ((uint)z >= size.z || (uint)y >= size.y)
                continue;
            const int line = image + y * x_strides.s2 + z * x_strides.s3;
            for (int kx = 0, shift = 0; kx < (WIDTH ? WIDTH : window.x); kx++, shift += dilation.x) {
                const int tap = (kz * window.y + ky) * window.x + kx;
                const VALUE weight = MODE == WEIGHTED ? READ(w, weights + tap * tap_stride) : 1;
                const int from = line + (corner.x + shift) * x_strides.s0;
                values sample;
                if (corner.x + shift < 0 || last + shift >= size.x) {
                    VALUE lanes[LANES];
                    for (int k = 0; k < LANES; k++) {
                        const bool inside = (uint)(corner.x + shift + k * stride.x) < size.x;
                        lanes[k] = inside ? READ(x, from + k * step) * weight : absent.s0;
                    }
                    sample = load_lanes(lanes);
                } else if (STEP == 2) {
                    sample = weight * (values)(LOAD(x, from, 1, LANES).even,
                                               LOAD(x, from + LANES - 1, 1, LANES).odd);
                } else {
                    sample = weight * LOAD(x, from, step, LANES);
                }
                result = MODE == MAXIMUM ? LARGER_FLOAT(sample, result) : result + sample;
            }
        }
#if MODE == MEAN
        integer taps = 0;
        for (int kx = 0; kx < window.x; kx++) {
            const integer column = columns + kx * dilation.x;
            taps += select((integer)0, (integer)1, column >= low.x & column < high.x);
        }
        result /= to_values(max(taps * (TAPS(y, corner.y) * TAPS(z, corner.z)), (integer)1));
#endif
        FINISH(result, i, at, count);
    }
}

#else

KERNEL void slide(TENSOR(x), TENSOR(w), int tap_stride, int4 size, int4 window, int4 stride,
                  int4 dilation, int4 padding, int4 low, int4 high, int4 index_strides, int width,
                  OUTPUTS)
{
    FOR_EACH_OUTPUT(i, tile, count) {
        int8 at = tile;
        at.s1 *= TILE;
        const int3 corner = at.s123 * stride.xyz - padding.xyz;
        const int lanes = DENSE ? LANES : count, step = DENSE ? 1 : x_strides.s0;
        const int image = OFFSET(x, i, ((int8)(0, 0, 0, 0, at.hi))), weights = OFFSET(w, i, at);
        values result[TILE], stored[TILE];
        EACH_PIXEL(p) result[p] = MODE == MAXIMUM ? LOWEST : MODE == INDEX ? -1 : 0;
#if MODE == INDEX
        x_value best[TILE];
#elif LONG
        values parts[TILE], sets[TILE];
        EACH_PIXEL(p) parts[p] = sets[p] = 0;
        int terms = 0;
#endif

        for (int kz = 0, z = corner.z; kz < window.z; kz++, z += dilation.z)
        for (int ky = 0, y = corner.y; ky < window.y; ky++, y += dilation.y) {
            if ((uint)z >= size.z || (uint)y >= size.y)
                continue;
            const int line = image + y * x_strides.s2 + z * x_strides.s3;
            for (int kx = 0; kx < window.x; kx++) {
#if MODE == WEIGHTED
                const int tap = (kz * window.y + ky) * window.x + kx;
                const values weight =
                    LOAD(w, weights + tap * tap_stride, DENSE ? 1 : w_strides.s0, lanes);
#endif
                EACH_PIXEL(p) {
                    const int column = corner.x + p * stride.x + kx * dilation.x;
                    if ((uint)column < size.x) {
                        const VECTOR(x_value) sample =
                            LOAD(x, line + column * x_strides.s1, step, lanes);
#if MODE == WEIGHTED
                        result[p] += sample * weight;
#elif MODE == MAXIMUM
                        result[p] = LARGER(sample, result[p]) ? sample : result[p];
#elif MODE == INDEX
                        if (result[p] < 0 || LARGER(sample, best[p])) {
                            best[p] = sample;
                            result[p] = column * index_strides.x + y * index_strides.y
                                        + z * index_strides.z;
                        }
#else
                        result[p] += sample;
#endif
                    }
                }
#if LONG
                if (++terms % PART == 0)
                    EACH_PIXEL(p) parts[p] += result[p], result[p] = 0;
                if (terms % (PART * PART) == 0)
                    EACH_PIXEL(p) sets[p] += parts[p], parts[p] = 0;
#endif
            }
        }
#if LONG
        EACH_PIXEL(p) result[p] += parts[p] + sets[p];
#endif

        EACH_PIXEL(p) stored[p] = result[p];
        for (int p = 0; p < TILE && at.s1 < width; p++, at.s1++) {
            // A GPU cannot index its registers, so there the results move up in turn.
            values value = stored[CPU ? p : 0];
#if !CPU
            EACH_PIXEL(q) stored[q] = stored[LESSER(q + 1, TILE - 1)];
#endif
#if MODE == MEAN
            value /= (VALUE)GREATER(
                TAPS(x, corner.x + p * stride.x) * TAPS(y, corner.y) * TAPS(z, corner.z), 1);
#endif
            FINISH(value, i, at, lanes);
        }
    }
}

#endif
