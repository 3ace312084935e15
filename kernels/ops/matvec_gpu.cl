// Convolution and matrix product on a GPU, for so few pixels that reading the weights is the cost.
//
// A work group has one panel and PIXELS pixels. Its work items take the panel's rows in runs, so
// that they read it as one stream, and add up their sums at the end. LANES is WEIGHT_RUN.

#include "ops/product_gpu.cl"

#define ACROSS LESSER(PANEL / LANES, GROUP)
#define DOWN (GROUP / ACROSS)
#define BATCH (RUN == 1 ? 4 : 1)  // The runs whose loads a work item has under way at a time.

typedef JOIN(run_of_, LANES) weight_run;

INLINE values weights_of(weight_run run)
{
    quad quads[LANES / 4];
    EACH(q, LANES / 4) quads[q] = JOIN(quad_of_, LANES)(run, q);
    return JOINED(quads);
}

kernel void matvec(PRODUCT)
{
    local values shared[PIXELS][GROUP];
    OPEN_PART(first_row, stop);
    const uint id = get_local_id(0) % GROUP, across = id % ACROSS, down = id / ACROSS;
    const uint tile = get_global_id(0) / GROUP, tiles_down = (pixels + PIXELS - 1) / PIXELS;
    const int first_pixel = tile % tiles_down * PIXELS;
    const int column = (tile / tiles_down * ACROSS + across) * LANES;
    const int8 group = group_at(get_global_id(1), shape);

    int4 corners[PIXELS];
    values sum[PIXELS];
    EACH(p, PIXELS) {
        const int8 at = pixel_at(LESSER(first_pixel + p, pixels - 1), shape) + group;
        corners[p] = corner_of(at, x_strides, stride, padding);
        sum[p] = 0;
    }

    global const x_type *input = FIRST(const x_type, x);
    global const w_type *weight =
        FIRST(const w_type, w) + column_at(column, LANES, group, w_strides, shape.s0);
    for (int first = first_row + down * RUN; first < stop; first += BATCH * DOWN * RUN) {
        weight_run weights[BATCH][RUN];
        input_run inputs[BATCH][PIXELS];
        EACH(n, BATCH) {
            const int row = first + n * DOWN * RUN;
            EACH(k, RUN) {
                global const w_type *from = weight + (row + k) * w_strides.s0;
                weights[n][k] = row + k < stop ? JOIN(READ_, LANES)(from) : (weight_run)0;
            }
            const reach own = REACH_OF(row);
            EACH(p, PIXELS) {
                const int4 place = corners[p] + own.by;
                const bool inside = row < stop & first_pixel + p < pixels & in_input(place, size);
                inputs[n][p] = inside ? READ_INPUTS(input + place.s0) : (input_run)0;
                inputs[n][p] = trimmed(inputs[n][p], own.channels);
            }
        }
        EACH(n, BATCH) EACH(k, RUN) EACH(p, PIXELS)
            sum[p] += input_of(inputs[n][p], k) * weights_of(weights[n][k]);
    }

    EACH(p, PIXELS) shared[p][id] = sum[p];
    for (uint gap = GROUP / 2; gap >= ACROSS; gap /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (id < gap)
            EACH(p, PIXELS) shared[p][id] += shared[p][id + gap];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int p = down; p < PIXELS && first_pixel + p < pixels && column < shape.s0; p += DOWN)
        FINISH(shared[p][across], column, pixel_at(first_pixel + p, shape) + group,
               LESSER(shape.s0 - column, LANES));
}
