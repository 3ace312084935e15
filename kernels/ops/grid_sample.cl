// GridSample, in up to three dimensions. Axis 0 has the channels if there is more than one lane.
//
// TAPS        on each axis: 1 for nearest, 2 for linear, 4 for cubic
// DIMENSIONS  how many coordinates a point of the grid has

#include "ops/outputs.cl"

enum { ZEROS, BORDER, REFLECTION };
// Whether -1 and 1 are the picture's edges or its outermost centres, or a coordinate is in pixels.
enum { EDGES, CENTRES, PIXELS };

// The pixel that stands for pixel `i`, or -1 if it counts as zero.
INLINE int padded(int i, int size, int padding, int align_corners)
{
    if (padding == REFLECTION && size > 1) {
        const uint period = 2u * (size - align_corners);
        const uint phase = (i < 0 ? -i - !align_corners : i) % period;
        return phase < size ? phase : period - phase - !align_corners;
    }
    return padding != ZEROS ? clamp(i, 0, size - 1) : (uint)i < size ? i : -1;
}

INLINE VALUE tap_weight(VALUE distance)
{
    const VALUE d = fabs(distance), a = -0.75f;
    if (TAPS < 4)
        return TAPS == 1 ? 1 : 1 - d;
    return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (((d - 5) * d + 8) * d - 4);
}

// `size` and `steps` are the input's along x, y and z. A point's coordinates lie `grid_step` apart.
KERNEL void grid_sample(TENSOR(x), int4 size, int4 steps, TENSOR(grid), int grid_step, int padding,
                        int units, OUTPUTS)
{
    const int align_corners = units == CENTRES;
    const int sizes[] = {size.x, size.y, size.z}, strides[] = {steps.x, steps.y, steps.z};
    FOR_EACH_OUTPUT(i, at, count) {
        int pixels[DIMENSIONS][TAPS], corners = 1;
        VALUE weights[DIMENSIONS][TAPS];
        values sum = 0;
        for (int axis = 0; axis < DIMENSIONS; axis++, corners *= TAPS) {
            const VALUE given = READ(grid, OFFSET(grid, i, at) + axis * grid_step);
            const VALUE free = units == PIXELS ? given
                               : align_corners ? (given + 1) / 2 * (sizes[axis] - 1)
                                               : ((given + 1) * sizes[axis] - 1) / 2;
            const VALUE place = fmin(fmax(free, (VALUE)-1e9f), (VALUE)1e9f);
            const VALUE whole = TAPS == 1 ? rint(place) : floor(place);
            for (int tap = 0; tap < TAPS; tap++) {
                const int shift = tap - (TAPS == 4);
                pixels[axis][tap] = padded((int)whole + shift, sizes[axis], padding, align_corners);
                weights[axis][tap] = tap_weight(place - whole - shift);
            }
        }
        for (int corner = 0; corner < corners; corner++) {
            int from = OFFSET(x, i, at);
            VALUE weight = 1;
            bool inside = true;
            for (int axis = 0, rest = corner; axis < DIMENSIONS; axis++, rest /= TAPS) {
                inside &= pixels[axis][rest % TAPS] >= 0;
                from += pixels[axis][rest % TAPS] * strides[axis];
                weight *= weights[axis][rest % TAPS];
            }
            if (inside)
                sum += LOAD(x, from, x_strides.s0, count) * weight;
        }
        FINISH(sum, i, at, count);
    }
}
