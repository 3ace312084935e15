// softmax(inner(q * k)) * x on a GPU, without ever storing the matrix of scores.
//
// `q`, `k`, `x` and `out` have a row's values on axis 0, the queries or the keys on axis 1, and
// then the batch. The generated function `inner` scales and masks. Its tensors have the keys on
// axis 0, and the queries on axis 1.
//
// A work group has SIDE queries and SIDE columns of the output, and takes the keys SIDE at a time.
// So both products are square tiles, whose results pass through local memory. A few work items
// share each query. They keep its largest score so far, and scale their sums down when that grows.
//
// UNIT  whether a matrix unit makes the products

#include "ops/attention.cl"

#define SIDE 64
#define PITCH (SIDE + 4)
#define PARTNERS (GROUP / SIDE)
#define APART (PARTNERS * LANES)
#define VECTORS (SIDE / APART)  // Those that a work item has of its query's row.
#define STEP 32

// A work item's part in staging SIDE lines of STEP values, or STEP lines of SIDE values.
#define LOADS (SIDE * STEP / LANES / GROUP)
#define LINE(n, length) ((id + (n) * GROUP) / ((length) / LANES))
#define ALONG_LINE(length) (id % ((length) / LANES) * LANES)

#include "ops/attention_tile.cl"
#include "matrix/attention_tile.cl"

// A vector from value `i` of row `row` on, with zeros beyond `length` and beyond `rows`.
#define FETCH(name, i, length, row, rows)                                                      \
    FETCH_AT(name, OFFSET(name, i, batch) + LESSER((int)(row), (rows) - 1) * name##_strides.s1, \
             (int)(row) < (rows) ? (length) - (int)(i) : 0)

INLINE float largest_of(float8 v)
{
    const float4 four = fmax(v.lo, v.hi);
    return fmax(fmax(four.x, four.y), fmax(four.z, four.w));
}

// A query sees the keys up to its own number plus `diagonal`. If `bare_sums` is not null, it gets
// (q * k) * x as [query][column], and nothing else is written.
ATTENTION_KERNEL void attend(TENSOR(q), TENSOR(k), TENSOR(x), int depth, int keys, int diagonal,
                             int zeros, int8 shape, global float *bare_sums, FUSED_PARAMETERS)
{
    local float4 shared[SIDE * PITCH / 4], weights[WEIGHT_QUADS];
    local float partners[GROUP];
    OPEN_SUMS(sums);
    const uint id = get_local_id(0) % GROUP, tile = get_global_id(0) / GROUP;
    const uint across = (shape.s0 + SIDE - 1) / SIDE;
    const int first_column = tile % across * SIDE, first = tile / across * SIDE;
    const int8 batch = position(get_global_id(1) * shape.s1, shape);
    const int row = id / PARTNERS, own = id % PARTNERS * LANES, query = first + row;
    const Place place = MOVED(PLACE_OF(batch), LESSER(query, shape.s1 - 1), 0);
    const bool bare = UNIT && bare_sums;
    local const float4 *line = shared + (row * PITCH + own) / 4;
#define VECTOR_OF(v) (float8)(line[APART / 4 * v], line[APART / 4 * v + 1])

    float8 totals[VECTORS];
    EACH(v, VECTORS) totals[v] = 0;
    float largest = -INFINITY, divisor = 0;
    const int stop = LESSER((long)keys, (long)first + SIDE + diagonal);
    const int visible = LESSER((long)keys, (long)query + 1 + diagonal);
    for (int start = 0; start < stop; start += SIDE) {
        CLEAR(sums);
        for (int done = 0; done < depth; done += STEP) {
            const int i = done + ALONG_LINE(STEP);
            barrier(CLK_LOCAL_MEM_FENCE);
            EACH(n, LOADS) {
                const int at = LINE(n, STEP);
                put_inputs(shared, at, i - done, FETCH(q, i, depth, first + at, shape.s1));
                put_keys(weights, at, i - done, FETCH(k, i, depth, start + at, keys));
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            MULTIPLY(sums, shared, 0, weights, true);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        PUT_SUMS(shared, sums);
        barrier(CLK_LOCAL_MEM_FENCE);

        // The scores move up in turn, so that one copy of `inner` serves them all.
        float8 scores[VECTORS];
        EACH(v, VECTORS) scores[v] = 0;
        float next = largest;
#pragma unroll 1
        for (int v = 0; v < VECTORS; v++) {
            const int key = start + own + APART * v, count = LESSER(keys - key, LANES);
            float8 score = VECTOR_OF(v);
            if (!bare && key < visible)
                score = inner(score, key, place, count, FUSED_ARGUMENTS);
            score = LANE_IDS < visible - key ? score : (float8)(bare ? 0 : -INFINITY);
            next = fmax(next, largest_of(score));
            EACH(n, VECTORS - 1) scores[n] = scores[n + 1];
            scores[VECTORS - 1] = score;
        }
        partners[id] = next;
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(n, PARTNERS) next = fmax(next, partners[row * PARTNERS + n]);
        const float base = next == -INFINITY ? 0 : next;
        const float shrink = bare ? 1 : exp2((largest - base) * M_LOG2E_F);
        largest = next;
        float8 added = 0;
        EACH(v, VECTORS) {
            const float8 weight = bare ? scores[v] : exp2((scores[v] - base) * M_LOG2E_F);
            put_inputs(shared, row, own + APART * v, to_operands(weight));
            added += weight;
        }
        divisor = divisor * shrink + dot(added.lo + added.hi, (float4)1);

        CLEAR(sums);
#pragma unroll 1
        for (int done = 0; done < SIDE; done += STEP) {
            const int i = ALONG_LINE(SIDE), at = id / (SIDE / LANES) * LOADS;
            operands rows[LOADS];
            EACH(n, LOADS)
                rows[n] = FETCH(x, first_column + i, shape.s0, start + done + at + n, keys);
            put_values(weights, at, i, rows);
            barrier(CLK_LOCAL_MEM_FENCE);
            MULTIPLY(sums, shared, done, weights, false);
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        PUT_SUMS(shared, sums);
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(v, VECTORS) totals[v] = totals[v] * shrink + VECTOR_OF(v);
    }

    partners[id] = divisor;
    barrier(CLK_LOCAL_MEM_FENCE);
    divisor = 0;
    EACH(n, PARTNERS) divisor += partners[row * PARTNERS + n];
    const float share = 1 / divisor;
    const int last = query < shape.s1 ? LESSER(first_column + SIDE, shape.s0) : 0;
#pragma unroll 1
    for (int column = first_column + own; column < last; column += APART) {
        const int count = LESSER(shape.s0 - column, LANES);
        if (bare) {
            float lanes[LANES];
            vstore8(totals[0], 0, lanes);
            EACH(n, LANES) if (n < count) bare_sums[query * shape.s0 + column + n] = lanes[n];
        } else {
            FINISH_AT(GIVES_ZEROS(divisor) ? (float8)0 : totals[0] * share, column, place, count);
        }
        EACH(v, VECTORS - 1) totals[v] = totals[v + 1];
    }
}
