// Convolution and matrix product on a GPU, in tiles that pass through local memory.
//
// A work group has a tile of pixels by columns. It is split into teams, which take the matrix's
// rows in turns, DEPTH at a time. Each work item of a team keeps a part of the tile in registers.
//
// TILE_COLUMNS  the columns of a tile. Its pixels follow from the size of the work group
// ITEM_PIXELS   the pixels of a work item, 4 or 8
// ITEM_COLUMNS  its columns, 4 or 8
// SPLIT         the teams
// STEP          the rows that a team has in local memory, unless its members need more to load
// DEPTHWISE     whether the inputs come from a depthwise convolution, which is computed here too

#include "ops/product_gpu.cl"
#if DEPTHWISE
#include "ops/depthwise_input.cl"
#endif

// A work group that is too small for those sizes gets smaller ones, as in the method Tiled.
#define ACROSS LESSER(TILE_COLUMNS / ITEM_COLUMNS, GROUP)
#define TEAMS LESSER(SPLIT, GROUP / ACROSS)
#define TEAM (GROUP / TEAMS)
#define DOWN (TEAM / ACROSS)
#define PIXELS (DOWN * ITEM_PIXELS)
#define COLUMNS (ACROSS * ITEM_COLUMNS)
#define DEPTH GREATER(LESSER(STEP, TEAM * RUN), TEAM * RUN / PIXELS)

#if COLUMNS < WEIGHT_RUN
#define WIDTH 4
#define READ_WEIGHTS(pointer) vload_half4(0, pointer)
#else
#define WIDTH WEIGHT_RUN
#define READ_WEIGHTS JOIN(READ_, WEIGHT_RUN)
#endif
typedef JOIN(run_of_, WIDTH) weight_run;

// Local memory is read in quads. The inputs are transposed as they are stored, and the gaps between
// their rows send the stores of 32 neighbouring work items to 32 banks.
#define INPUT_ROW(k) ((k) * (PIXELS / 4 + 1) + (k) / 8 * (RUN == 8 ? 4 : 2))
#define WEIGHT_ROW(k) (INPUT_ROW(DEPTH) + (k) * (COLUMNS / 4))

// What a work item loads in one step: one run of rows for several pixels, and runs of weights.
#define RUNS (DEPTH / RUN)
#define APART (TEAM / RUNS)
#define INPUT_LOADS (PIXELS / APART)
#define WEIGHT_RUNS (COLUMNS / WIDTH)
#define WEIGHT_LOADS ((DEPTH * WEIGHT_RUNS + TEAM - 1) / TEAM)
// Whether there are registers for those loads while the work item multiplies.
#define OVERLAP (!DEPTHWISE && sizeof(VALUE) < 8 && INPUT_LOADS <= (RUN > 1 ? 4 : 8))

// Every work item has room to store its weights, even if they are beyond the last row. After a
// branch there, AMD's compiler would put off multiplying, and keep all the factors in registers.
#define TEAM_QUADS (WEIGHT_ROW(0) + WEIGHT_LOADS * TEAM * (WIDTH / 4))

// A work item's sums are blocks of 4 pixels by one quad of columns.
#define QUADS (ITEM_COLUMNS / 4)
#define BLOCKS (ITEM_PIXELS / 4 * QUADS)
// The vectors of outputs that a team has for one pixel of each member's block.
#define VECTORS (TEAM * 4 / LANES)

// These are not arrays, which Intel's compiler would leave in memory for values of 8 bytes.
typedef struct { quad p0, p1, p2, p3; } block;
typedef struct { block b0, b1, b2, b3; } blocks;

INLINE void add_product(block *sum, quad inputs, quad weights)
{
    sum->p0 += inputs.s0 * weights;
    sum->p1 += inputs.s1 * weights;
    sum->p2 += inputs.s2 * weights;
    sum->p3 += inputs.s3 * weights;
}

// The product of one step's inputs and weights. Neighbouring work items read neighbouring quads.
INLINE void multiply(local const quad *staged, int across, int down, blocks *sums)
{
    // Intel's compiler would start too many loads at once in a longer run.
#pragma unroll 1
    for (int part = 0; part < DEPTH; part += 16) {
        local const quad *inputs = staged + INPUT_ROW(part) + down;
        local const quad *weights = staged + WEIGHT_ROW(part) + across;
#define ADD(n)                                                            \
    if (n < BLOCKS)                                                       \
        add_product(&sums->b##n, inputs[INPUT_ROW(k) + n / QUADS * DOWN], \
                    weights[k * (COLUMNS / 4) + n % QUADS * ACROSS]);
        EACH(k, LESSER(DEPTH, 16)) { ADD(0) ADD(1) ADD(2) ADD(3) }
    }
}

#if DEPTHWISE
kernel void convolve_pair(PRODUCT, TENSOR(taps), int tap_stride, int4 dilation)
#else
kernel void convolve(PRODUCT)
#endif
{
    local quad shared[GREATER(TEAMS * TEAM_QUADS, 4 * GROUP)];
    OPEN_TILE(PIXELS, COLUMNS);
    OPEN_PART(first_row, stop);
    const uint id = get_local_id(0) % GROUP, team = id / TEAM, member = id % TEAM;
    const uint across = member % ACROSS, down = member / ACROSS;
    local quad *staged = shared + team * TEAM_QUADS;

    const int own_row = member % RUNS * RUN, own_pixel = member / RUNS;
    const int team_row = first_row + team * DEPTH;
#if !DEPTHWISE
    reach next = REACH_OF(team_row + own_row);
#endif
    global const w_type *weight[WEIGHT_LOADS];
    EACH(n, WEIGHT_LOADS) {
        const uint number = member + n * TEAM, row = team_row + number / WEIGHT_RUNS;
        const uint column = first_column + number % WEIGHT_RUNS * WIDTH;
        weight[n] = FIRST(const w_type, w) + column_at(column, WIDTH, group, w_strides, shape.s0)
                    + row * w_strides.s0;
    }

    blocks sums;
    sums.b0.p0 = sums.b0.p1 = sums.b0.p2 = sums.b0.p3 = 0;
    sums.b1 = sums.b2 = sums.b3 = sums.b0;

    // With OVERLAP, a step starts its loads and multiplies those of the step before meanwhile.
    for (int done = 0; done < stop - first_row + OVERLAP * TEAMS * DEPTH; done += TEAMS * DEPTH) {
        const int left = stop - team_row - done;
#if !DEPTHWISE
        const reach own = next;
        global const x_type *input = FIRST(const x_type, x) + own.by.s0;
        input_run inputs[INPUT_LOADS];
        EACH(n, INPUT_LOADS) {
            const int4 corner = corners[own_pixel + n * APART];
            const bool inside = in_input(corner + own.by, size);
            inputs[n] = own_row < left & inside ? READ_INPUTS(input + corner.s0) : (input_run)0;
        }
#endif
        weight_run weights[WEIGHT_LOADS];
        EACH(n, WEIGHT_LOADS) {
            const int number = member + n * TEAM;
            const bool wanted = number < DEPTH * WEIGHT_RUNS & number < left * WEIGHT_RUNS;
            weights[n] = wanted ? READ_WEIGHTS(weight[n]) : (weight_run)0;
            weight[n] += TEAMS * DEPTH * w_strides.s0;
        }

        if (OVERLAP) {
            if (done)
                multiply(staged, across, down, &sums);
            barrier(CLK_LOCAL_MEM_FENCE);
        }

        local VALUE *to = (local VALUE *)(staged + INPUT_ROW(own_row));
#if DEPTHWISE
        const int channel = team_row + done + own_row, count = LESSER(left - own_row, LANES);
#pragma unroll 1
        for (int pixel = own_pixel; pixel < PIXELS; pixel += APART) {
            values result = 0;
            if (count > 0) {
                result = window_sum(FIRST(const x_type, x) + channel, x_strides,
                                    FIRST(const taps_type, taps) + channel, tap_stride,
                                    corners[pixel], size, dilation);
                const Place place = PLACE_OF(((int8)(0, places[pixel], 0, 0, 0)));
                result = inner(result, channel, place, count, FUSED_ARGUMENTS);
            }
            VALUE lanes[LANES];
            store_lanes(result, lanes);
            EACH(k, LANES) to[4 * INPUT_ROW(k) + pixel] = k < count ? lanes[k] : 0;
        }
#else
        next = REACH_OF(team_row + own_row + done + TEAMS * DEPTH);
        EACH(n, INPUT_LOADS) EACH(k, RUN)
            to[4 * INPUT_ROW(k) + own_pixel + n * APART] =
                input_of(trimmed(inputs[n], own.channels), k);
#endif
        EACH(n, WEIGHT_LOADS) {
            local quad *quads = staged + WEIGHT_ROW(0) + (member + n * TEAM) * (WIDTH / 4);
            EACH(q, WIDTH / 4) quads[q] = JOIN(quad_of_, WIDTH)(weights[n], q);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        if (!OVERLAP) {
            multiply(staged, across, down, &sums);
            barrier(CLK_LOCAL_MEM_FENCE);
        }
    }

    // The sums pass through local memory a block at a time. That adds up the teams, and it lets one
    // copy of the fused operators serve them all, since registers cannot be indexed.
#pragma unroll 1
    for (uint b = 0; b < BLOCKS; b++) {
        shared[id] = sums.b0.p0, shared[GROUP + id] = sums.b0.p1;
        shared[2 * GROUP + id] = sums.b0.p2, shared[3 * GROUP + id] = sums.b0.p3;
        sums.b0 = sums.b1;
        if (BLOCKS > 2)
            sums.b1 = sums.b2, sums.b2 = sums.b3;
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
        for (uint vector = id; vector < 4 * VECTORS; vector += GROUP) {
            const uint p = vector / VECTORS, owner = vector % VECTORS * (LANES / 4);
            local const quad *parts = shared + p * GROUP + owner;
            values all = JOINED(parts);
            EACH(other, TEAMS - 1) all += JOINED(parts + (other + 1) * TEAM);
            const int pixel = (b / QUADS * DOWN + owner / ACROSS) * 4 + p;
            const int column = (b % QUADS * ACROSS + owner % ACROSS) * 4;
            FINISH_IN_TILE(all, pixel, column);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
