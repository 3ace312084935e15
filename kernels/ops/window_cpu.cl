// Depthwise convolution and max pooling on a CPU, where the channels lie side by side.
//
// The axes are as in window.cl. A tile is PIXELS neighbours along x, by one vector of channels.
// Each input of a row is loaded once, and goes to all the tile's outputs whose windows it is in.
//
// WEIGHTED                 1 for a convolution, and 0 for the maximum
// TAPS, STRIDE, DILATION   the window along x

#include "ops/outputs.cl"

#define EACH_PIXEL(p) UNROLLED for (int p = 0; p < PIXELS; p++)
#define SPAN ((PIXELS - 1) * STRIDE + (TAPS - 1) * DILATION + 1)

#if WEIGHTED
#define TAKE(result, sample, weight) (result + (sample) * (weight))
#else
#define TAKE(result, sample, weight) LARGER_FLOAT(sample, result)
#endif

// Gives the input in column `j` to each output whose window has it.
INLINE void spread(values result[PIXELS], values sample, const values weight[TAPS], int j)
{
    UNROLLED for (int kx = 0; kx < TAPS; kx++) {
        const int start = j - kx * DILATION, p = start / STRIDE;
        if (start >= 0 && start % STRIDE == 0 && p < PIXELS)
            result[p] = TAKE(result[p], sample, weight[kx]);
    }
}

INLINE ulong bits_below(int n) { return n >= 64 ? ~0UL : (1UL << GREATER(n, 0)) - 1; }

// How many taps of a window from `start` on come before `limit`.
INLINE int taps_before(int limit, int start, int dilation, int taps)
{
    const int distance = GREATER(limit - start, 0);
    return LESSER(dilation == 1 ? distance : (distance + dilation - 1) / dilation, taps);
}

KERNEL void slide_rows(TENSOR(x), TENSOR(w), int tap_stride, int4 size, int4 window, int4 stride,
                       int4 dilation, int4 padding, int width, int8 shape, int rows, int band,
                       int piece, FUSED_PARAMETERS)
{
    const int row_step = dilation.y * x_strides.s2, plane_step = dilation.z * x_strides.s3;
    global const x_type *input = FIRST(const x_type, x);
    const int first = get_global_id(0) * piece, stop = LESSER(first + piece, width);
    shape.s1 = 1;  // So that a row is all the pixels along x.
    FOR_EACH_ROW(at) {
        const int3 corner = at.s123 * stride.xyz - padding.xyz;
        const int3 low = {0, taps_before(0, corner.y, dilation.y, window.y),
                          taps_before(0, corner.z, dilation.z, window.z)};
        const int3 high = {0, taps_before(size.y, corner.y, dilation.y, window.y),
                           taps_before(size.z, corner.z, dilation.z, window.z)};
        const int origin = offset_at(x_strides, (int8)(0, 0, corner.yz, at.hi));
        global const w_type *weights = FIRST(const w_type, w) + offset_at(w_strides, at);
        const Place start_of_row = PLACE_OF(at);

        for (int column = first; column < stop; column += PIXELS) {
            const int left = column * STRIDE - padding.x, image = origin + left * x_strides.s1;
            const ulong present = bits_below(size.x - left) & ~bits_below(-left);
            // The last vector overlaps the one before it.
            for (int channel = 0; channel < shape.s0; channel += LANES) {
                const int i = LESSER(channel, shape.s0 - LANES);
                values result[PIXELS], stored[PIXELS];
                EACH_PIXEL(p) result[p] = WEIGHTED ? 0 : LOWEST;
                for (int kz = low.z; kz < high.z; kz++)
                for (int ky = low.y; ky < high.y; ky++) {
                    global const w_type *taps =
                        weights + i + (kz * window.y + ky) * TAPS * tap_stride;
                    values weight[TAPS];
                    UNROLLED for (int kx = 0; kx < TAPS * WEIGHTED; kx++, taps += tap_stride)
                        weight[kx] = LOAD_AT(w, taps, 1, LANES);
                    global const x_type *next =
                        input + (image + i + ky * row_step + kz * plane_step);
                    // The test also stops the compiler loading the whole row first, and spilling.
                    UNROLLED for (int j = 0; j < SPAN; j++, next += x_strides.s1)
                        if (present >> j & 1)
                            spread(result, LOAD_AT(x, next, 1, LANES), weight, j);
                }
                EACH_PIXEL(p) stored[p] = result[p];
                Place place = MOVED(start_of_row, column, 0);
                ROLLED for (int p = 0; p < LESSER(stop - column, PIXELS); p++) {
                    FINISH_AT(stored[p], i, place, LANES);
                    place = MOVED(place, 1, 0);
                }
            }
        }
    }
}
