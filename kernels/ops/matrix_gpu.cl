// Convolution and matrix product on a GPU's matrix unit. The operands are half, and sums are float.
//
// A work group has a tile of pixels by columns, and each of its waves has a part of that in
// registers. The operands pass through a ring of stages in local memory, STEP rows at a time and in
// chunks of 16 bytes.
//
// TILE_PIXELS, TILE_COLUMNS  the work group's tile
// WAVE_PIXELS, WAVE_COLUMNS  a wave's part of it
// STAGES                     the length of the ring
// ASYNC                      whether the unit copies to local memory by itself, without registers
// EMULATED                   whether plain OpenCL C stands in for the unit's instructions
//
// A unit's file provides:
//
// WAVE, UNIT_PIXELS, UNIT_COLUMNS, UNIT_DEPTH  the lanes that work together, and their product
// load_inputs, load_weights                    which fetch a fragment from a stage
// no_sums, multiply_add                        for an `accumulator`
// UNIT_SUMS, sum_of, pixel_of, column_of       a lane's sums, and which outputs they are
// EXCHANGE_WORDS                               the local memory that each emulated lane needs
// start_copy, OPEN_, COMMIT_ and AWAIT_COPIES  if it offers ASYNC

#include "ops/product_gpu.cl"

#define STEP 32
#define INPUT_CHUNKS (STEP / 8)
#define WEIGHT_CHUNKS (TILE_COLUMNS / 8)
#define STAGE (TILE_PIXELS * INPUT_CHUNKS + STEP * WEIGHT_CHUNKS)

// A row's chunks are permuted, so that a chunk of eight neighbouring rows covers all 32 banks.
#define SWIZZLED(row, chunk, width) \
    ((row) * (width) + ((chunk) ^ (row) / GREATER(8 / (width), 1) % LESSER(width, 8)))
#define INPUT_CHUNK(pixel, chunk) SWIZZLED(pixel, chunk, INPUT_CHUNKS)
#define WEIGHT_CHUNK(k, chunk) (TILE_PIXELS * INPUT_CHUNKS + SWIZZLED(k, chunk, WEIGHT_CHUNKS))

// What a work item loads in one step: one chunk of rows for several pixels, and chunks of weights.
#define INPUT_LOADS (TILE_PIXELS * INPUT_CHUNKS / GROUP)
#define WEIGHT_LOADS ((STEP * WEIGHT_CHUNKS + GROUP - 1) / GROUP)
#define PIXELS_APART (GROUP / INPUT_CHUNKS)
#define ROWS_APART (GROUP / WEIGHT_CHUNKS)
#define ASYNC_INPUTS (ASYNC && RUN == 8)

// A chunk of `count` halves at any address, which lie `stride` apart, and then zeros.
INLINE uint4 gather_chunk(global const half *from, int stride, int count)
{
    uint lanes[8];
    EACH(k, 8) lanes[k] = k < count ? ((global const ushort *)from)[k * stride] : 0;
    return (uint4)(lanes[0], lanes[2], lanes[4], lanes[6])
           | (uint4)(lanes[1], lanes[3], lanes[5], lanes[7]) << 16;
}

#if NVIDIA
#include "matrix/nvidia.cl"
#endif

#define WAVES_ACROSS (TILE_COLUMNS / WAVE_COLUMNS)
#define DOWN (WAVE_PIXELS / UNIT_PIXELS)
#define ACROSS (WAVE_COLUMNS / UNIT_COLUMNS)
// A strip is the sums of one fragment's pixels, across a wave's columns.
#define STRIP_PITCH (WAVE_COLUMNS + 8)
#define STRIP (UNIT_PIXELS * STRIP_PITCH / 4)

// Each emulated instruction has two barriers. Unrolled, they would take a driver long to compile.
#if EMULATED
#define EACH_FRAGMENT(i, n) _Pragma("unroll 1") for (int i = 0; i < (n); i++)
#else
#define EACH_FRAGMENT EACH
#endif

// If `bare_sums` is not null, it gets the sums as [pixel][column], and nothing else is written.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void matrix(PRODUCT, global float *bare_sums)
{
    local uint4 stages[GREATER(STAGES * STAGE, GROUP / WAVE * STRIP)];
    local uint exchange[EMULATED ? EXCHANGE_WORDS * GROUP : 1];
    OPEN_TILE(TILE_PIXELS, TILE_COLUMNS);
    OPEN_PART(first_row, stop);
    const uint id = get_local_id(0) % GROUP, lane = id % WAVE, wave = id / WAVE;
    const int wave_pixel = wave / WAVES_ACROSS * WAVE_PIXELS;
    const int wave_column = wave % WAVES_ACROSS * WAVE_COLUMNS;

    const uint input_chunk = id % INPUT_CHUNKS, own_pixel = id / INPUT_CHUNKS;
    reach next = REACH_OF(first_row + 8 * (int)input_chunk);
    global const half *input = FIRST(const half, x);

    const uint weight_chunk = id % WEIGHT_CHUNKS, own_row = id / WEIGHT_CHUNKS;
    const int own_column = first_column + 8 * weight_chunk;
    global const half *weight =
        FIRST(const half, w) + column_at(own_column, 8, group, w_strides, shape.s0);

    accumulator sums[DOWN][ACROSS];
    EACH(m, DOWN) EACH(n, ACROSS) sums[m][n] = no_sums();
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
        EACH(n, INPUT_LOADS) {
            const uint pixel = own_pixel + n * PIXELS_APART;
            const int4 place = corners[pixel] + now.by;
            const int count = wanted & in_input(place, size) ? present : 0;
            global const half *from = input + (count ? place.s0 : 0);
#if ASYNC_INPUTS
            start_copy(&own, stages, filling + INPUT_CHUNK(pixel, input_chunk), from, count);
#elif RUN == 8
            inputs[n] = trimmed(count ? READ_8(from) : (uint4)0, present);
#else
            inputs[n] = gather_chunk(from, x_strides.s0, count);
#endif
        }
        EACH(n, WEIGHT_LOADS) {
            const uint k = own_row + n * ROWS_APART;
            const bool inside = k < STEP & row + (int)k < stop;
            global const half *from = weight + (inside ? (row + (int)k) * w_strides.s0 : 0);
#if ASYNC
            if (k < STEP)
                start_copy(&own, stages, filling + WEIGHT_CHUNK(k, weight_chunk), from, 8 * inside);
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
            EACH_FRAGMENT(m, DOWN)
                a[m] = load_inputs(stage, wave_pixel + m * UNIT_PIXELS, k, exchange);
            EACH_FRAGMENT(n, ACROSS)
                b[n] = load_weights(stage, k, wave_column + n * UNIT_COLUMNS, exchange);
            EACH_FRAGMENT(f, DOWN * ACROSS)
                multiply_add(&sums[f / ACROSS][f % ACROSS], a[f / ACROSS], b[f % ACROSS], exchange);
        }

#if !ASYNC_INPUTS
        EACH(n, INPUT_LOADS)
            stages[filling + INPUT_CHUNK(own_pixel + n * PIXELS_APART, input_chunk)] = inputs[n];
#endif
#if !ASYNC
        EACH(n, WEIGHT_LOADS)
            if (own_row + n * ROWS_APART < STEP)
                stages[filling + WEIGHT_CHUNK(own_row + n * ROWS_APART, weight_chunk)] = weights[n];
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
        EACH(n, ACROSS) EACH(e, UNIT_SUMS)
            strip[pixel_of(lane, e) * STRIP_PITCH + n * UNIT_COLUMNS + column_of(lane, e)] =
                sum_of(sums[0][n], e);
        EACH(m, DOWN - 1) EACH(n, ACROSS) sums[m][n] = sums[m + 1][n];
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
        for (uint place = lane * LANES; place < UNIT_PIXELS * WAVE_COLUMNS; place += WAVE * LANES) {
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
