// Convolution and matrix product on a GPU's matrix unit.
//
// A work group has a tile of pixels by columns, and each of its waves has a part of that in
// registers. The operands pass through a ring of stages in local memory.
//
// TILE_PIXELS, TILE_COLUMNS  the work group's tile
// WAVE_PIXELS, WAVE_COLUMNS  a wave's part of it
// STAGES                     the length of the ring

#include "ops/product_gpu.cl"
#include "matrix/unit.cl"

// A place in the ring has a stage of inputs, and then one of weights.
#define WEIGHTS (TILE_PIXELS * CHUNKS)
#define STAGE ((TILE_PIXELS + TILE_COLUMNS) * CHUNKS)

// What a work item loads in one step: one chunk of rows for several pixels, and one chunk of
// columns for several rows.
#define PIXELS_APART (GROUP / CHUNKS)
#define INPUT_LOADS ((TILE_PIXELS + PIXELS_APART - 1) / PIXELS_APART)
#define WEIGHT_CHUNKS (TILE_COLUMNS / 8)
#define ROWS_APART (GROUP / WEIGHT_CHUNKS * TOGETHER)
#define WEIGHT_LOADS ((STEP + ROWS_APART - 1) / ROWS_APART * TOGETHER)
#define ASYNC_INPUTS (ASYNC && RUN == 8)

#define WAVES_ACROSS (TILE_COLUMNS / WAVE_COLUMNS)
#define DOWN (WAVE_PIXELS / UNIT_PIXELS)
#define ACROSS (WAVE_COLUMNS / UNIT_COLUMNS)
// A strip is the sums of one fragment's pixels, across a wave's columns.
#define STRIP_PITCH (WAVE_COLUMNS + 8)
#define STRIP (UNIT_PIXELS * STRIP_PITCH / 4)

// If `bare_sums` is not null, it gets the sums as [pixel][column], and nothing else is written.
MATRIX_KERNEL void matrix(PRODUCT, global float *bare_sums)
{
    local uint4 stages[GREATER(STAGES * STAGE, GROUP / WAVE * STRIP)];
    EXCHANGE;
    OPEN_TILE(TILE_PIXELS, TILE_COLUMNS);
    OPEN_PART(first_row, stop);
    const uint id = get_local_id(0) % GROUP, wave = id / WAVE;
    const int wave_pixel = wave / WAVES_ACROSS * WAVE_PIXELS;
    const int wave_column = wave % WAVES_ACROSS * WAVE_COLUMNS;

    const uint input_chunk = id % CHUNKS, own_pixel = id / CHUNKS;
    reach next = REACH_OF(first_row + 8 * (int)input_chunk);
    global const half *input = FIRST(const half, x);

    // Neighbouring work items store to neighbouring banks.
#if BY_COLUMN
#define PAIRS LESSER(GROUP / WEIGHT_CHUNKS, STEP / 2)
    const uint weight_chunk = id / PAIRS % WEIGHT_CHUNKS;
    const uint own_row = (id % PAIRS + id / (PAIRS * WEIGHT_CHUNKS) * PAIRS) * 2;
#else
    const uint weight_chunk = id % WEIGHT_CHUNKS, own_row = id / WEIGHT_CHUNKS;
#endif
#define ROW(n) (own_row + (n) % TOGETHER + (n) / TOGETHER * ROWS_APART)
#define PIXEL(n) (own_pixel + (n) * PIXELS_APART)
    const int own_column = first_column + 8 * weight_chunk;
    global const half *weight =
        FIRST(const half, w) + column_at(own_column, 8, group, w_strides, shape.s0);

    float8 sums[DOWN][ACROSS];
    EACH(m, DOWN) EACH(n, ACROSS) sums[m][n] = 0;
#if ASYNC
    OPEN_COPIES(own);
#endif

    // A step multiplies one stage, and meanwhile fills the one that the step before has multiplied.
    int filling = 0, multiplying = STAGE;
    for (int row = first_row; row < stop + (STAGES - 1) * STEP; row += STEP) {
#if ASYNC
        AWAIT_COPIES(own, stages, STAGES - 2);
#endif
        barrier(CLK_LOCAL_MEM_FENCE);

        const reach now = next;
        const int present = RAGGED || RUN == 1 ? LESSER(now.channels, 8) : 8;
        const bool wanted = row + 8 * (int)input_chunk < stop;
        next = REACH_OF(row + STEP + 8 * (int)input_chunk);
        uint4 inputs[INPUT_LOADS], weights[WEIGHT_LOADS];
        EACH(n, INPUT_LOADS) if (PIXEL(n) < TILE_PIXELS) {
            const int4 place = corners[PIXEL(n)] + now.by;
            const int count = wanted & in_input(place, size) ? present : 0;
            global const half *from = input + (count ? place.s0 : 0);
#if ASYNC_INPUTS
            start_copy(&own, stages, filling + INPUT_CHUNK(PIXEL(n), input_chunk), from, count);
#elif RUN == 8
            inputs[n] = trimmed(count ? READ_8(from) : (uint4)0, present);
#else
            inputs[n] = gather_chunk(from, x_strides.s0, count);
#endif
        }
        EACH(n, WEIGHT_LOADS) {
            const uint k = ROW(n);
            const bool inside = k < STEP & row + (int)k < stop;
            global const half *from = weight + (inside ? (row + (int)k) * w_strides.s0 : 0);
#if ASYNC
            const int to = filling + WEIGHTS + WEIGHT_CHUNK(k, weight_chunk, TILE_COLUMNS);
            if (k < STEP)
                start_copy(&own, stages, to, from, 8 * inside);
#else
            weights[n] = inside ? READ_8(from) : (uint4)0;
#endif
        }
#if ASYNC
        COMMIT_COPIES(own);
#endif

        // Until the ring has filled, there is nothing to multiply.
        const int depth_ready = row - first_row >= (STAGES - 1) * STEP ? STEP : 0;
        local const uint4 *stage = stages + multiplying;
#if EMULATED
        for (int k = 0; k < depth_ready; k += UNIT_DEPTH) {
#else
        if (depth_ready) _Pragma("unroll") for (int k = 0; k < STEP; k += UNIT_DEPTH) {
#endif
            input_fragment a[DOWN];
            weight_fragment b[ACROSS];
            EACH_FRAGMENT(n, ACROSS) {
                const int column = wave_column + n * UNIT_COLUMNS;
                b[n] = load_weights(stage + WEIGHTS, TILE_COLUMNS, k, column, exchange);
            }
            EACH_FRAGMENT(m, DOWN)
                a[m] = load_inputs(stage, wave_pixel + m * UNIT_PIXELS, k, exchange);
            EACH_FRAGMENT(f, DOWN * ACROSS) {
                const int m = f / ACROSS, n = f % ACROSS;
                sums[m][n] = multiply_add(a[m], b[n], sums[m][n], exchange);
            }
        }

#if !ASYNC_INPUTS
        EACH(n, INPUT_LOADS) if (PIXEL(n) < TILE_PIXELS)
            stages[filling + INPUT_CHUNK(PIXEL(n), input_chunk)] = inputs[n];
#endif
#if !ASYNC
        EACH(n, WEIGHT_LOADS) if (n % TOGETHER == 0 && ROW(n) < STEP)
            store_weights(stages + filling + WEIGHTS, TILE_COLUMNS, ROW(n), weight_chunk,
                          weights + n);
#endif
        filling = multiplying;
        multiplying = multiplying + STAGE == STAGES * STAGE ? 0 : multiplying + STAGE;
    }
#if ASYNC
    AWAIT_COPIES(own, stages, 0);
#endif

    // The sums pass through local memory a strip at a time. That gives each lane neighbouring
    // columns to store, and lets one copy of the fused operators serve them all.
    local float *strip = (local float *)(stages + wave * STRIP);
#pragma unroll 1
    for (int done = 0; done < WAVE_PIXELS; done += UNIT_PIXELS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(n, ACROSS) EACH(e, 8)
            strip[pixel_of(LANE, e) * STRIP_PITCH + n * UNIT_COLUMNS + column_of(LANE, e)] =
                sum_of(sums[0][n], e);
        EACH(m, DOWN - 1) EACH(n, ACROSS) sums[m][n] = sums[m + 1][n];
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
        for (uint place = LANE * LANES; place < UNIT_PIXELS * WAVE_COLUMNS; place += WAVE * LANES) {
            local const float *from =
                strip + place / WAVE_COLUMNS * STRIP_PITCH + place % WAVE_COLUMNS;
            const int pixel = wave_pixel + done + place / WAVE_COLUMNS;
            const int column = wave_column + place % WAVE_COLUMNS;
            if (!bare_sums) {
                FINISH_IN_TILE(JOINED((local const quad *)from), pixel, column);
            } else if (first_pixel + pixel < pixels) {
                const int start = (first_pixel + pixel) * shape.s0 + first_column + column;
#pragma unroll 1
                for (int k = 0; k < LESSER(shape.s0 - first_column - column, LANES); k++)
                    bare_sums[start + k] = from[k];
            }
        }
    }
}
