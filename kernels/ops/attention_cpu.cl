// softmax(inner(q * k)) * x, without ever storing the matrix of scores.
//
// `q`, `k`, `x` and `out` have a row's values on axis 0, the queries or the keys on axis 1, and
// then the batch. The generated function `inner` scales and masks. Its tensors have the queries on
// axis 0, and the keys on axis 1.
//
// Lanes run along the queries, so softmax never combines the lanes of a vector. A work item takes
// a few panels of queries through the keys, a chunk at a time. It keeps each query's largest score
// so far, and scales its sums down when that grows.
//
// DEPTH       at least the length of a row
// MAX_PANELS  the most panels of queries that a work item has

#include "ops/attention.cl"
#include "ops/tile_cpu.cl"

#define CHUNK (16 * PIXELS)
#define PITCH (DEPTH + 16)

// Copies the `count` rows from `first` on into private memory.
#define COPY_ROWS(target, name, length, first, count)                                        \
    for (int row = 0, from = OFFSET(name, 0, batch) + (first) * name##_strides.s1; row < count; \
         row++, from += name##_strides.s1)                                                   \
        ROLLED for (int i = 0; i < length; i += LANES)                                       \
            store_lanes(LOAD(name, from + i * name##_strides.s0, name##_strides.s0,          \
                             LESSER(length - i, LANES)), target[row] + i)

// Weights below 1e-26 become zero. Their products would be subnormal numbers, which are slow.
INLINE values weight_of(values difference)
{
    return exp_term_float(difference < -60 ? -INFINITY : difference);
}

// A query sees the keys up to its own number plus `diagonal`.
KERNEL void attend(TENSOR(q), TENSOR(k), TENSOR(x), int depth, int keys, int diagonal, int zeros,
                   int band, int8 shape, FUSED_PARAMETERS)
{
    const int first = get_global_id(0) * band, queries = LESSER(band, shape.s1 - first);
    const int8 batch = position(get_global_id(1) * shape.s1, shape);
    const int panels = (queries + PANEL - 1) / PANEL, width = shape.s0;
    const Place origin = PLACE_OF(batch);

    values transposed[MAX_PANELS][DEPTH][VECTORS], totals[MAX_PANELS][DEPTH + PIXELS][VECTORS];
    values largest[MAX_PANELS][VECTORS], divisor[MAX_PANELS][VECTORS], scores[CHUNK][VECTORS];
    float key_rows[CHUNK][PITCH], value_rows[CHUNK][PITCH];

    for (int query = 0; query < panels * PANEL; query++) {
        const int from = OFFSET(q, 0, batch) + (first + LESSER(query, queries - 1)) * q_strides.s1;
        float *column = (float *)transposed[query / PANEL] + query % PANEL;
        ROLLED for (int d = 0; d < depth; d++)
            column[d * PANEL] = READ(q, from + d * q_strides.s0);
    }
    for (int panel = 0; panel < panels; panel++) {
        EACH_VECTOR(v) largest[panel][v] = -INFINITY, divisor[panel][v] = 0;
        ROLLED for (int d = 0; d < width + PIXELS; d++)
            EACH_VECTOR(v) totals[panel][d][v] = 0;
    }
    // A tile may reach beyond the last key, or the end of a row. Those sums are never used.
    for (int row = 0; row < CHUNK; row++)
        ROLLED for (int i = 0; i < PITCH; i += LANES)
            store_lanes((values)0, key_rows[row] + i), store_lanes((values)0, value_rows[row] + i);

    const int stop = LESSER((long)keys, (long)first + queries + diagonal);
    for (int start = 0; start < stop; start += CHUNK) {
        const int chunk = LESSER(CHUNK, stop - start);
        COPY_ROWS(key_rows, k, depth, start, chunk);
        COPY_ROWS(value_rows, x, width, start, chunk);

        for (int panel = 0; panel < panels; panel++) {
            values sum[PIXELS][VECTORS], shrink[VECTORS];
            for (int key = 0; key < chunk; key += PIXELS) {
                EACH_SUM(p, v) sum[p][v] = 0;
                const float *sample = key_rows[key];
                const values *factor = transposed[panel][0];
                for (int d = 0; d < depth; d++, sample++, factor += VECTORS)
                    ACCUMULATE(sum, sample[p * PITCH], factor[v])
                EACH_SUM(p, v) scores[key + p][v] = sum[p][v];
            }

            ROLLED for (int v = 0; v < VECTORS; v++) {
                const int i = first + LESSER(panel * PANEL + v * LANES, queries - 1);
                const int count = LESSER(first + queries - i, LANES);
                values top = largest[panel][v], total = 0;
                ROLLED for (int key = 0; key < chunk; key++) {
                    const Place place = MOVED(origin, start + key, 0);
                    scores[key][v] = inner(scores[key][v], i, place, count, FUSED_ARGUMENTS);
                    const int hidden = start + key - diagonal - i;  // The lanes before its query.
                    if (hidden > 0)
                        scores[key][v] = LANE_IDS < hidden ? (values)-INFINITY : scores[key][v];
                    top = GREATER(scores[key][v], top);
                }
                // While all its keys are masked, a query has nothing to subtract.
                const values centre = top == -INFINITY ? 0 : top;
                ROLLED for (int key = 0; key < chunk; key++)
                    total += scores[key][v] = weight_of(scores[key][v] - centre);
                shrink[v] = weight_of(largest[panel][v] - centre);
                divisor[panel][v] = divisor[panel][v] * shrink[v] + total;
                largest[panel][v] = top;
            }

            for (int d = 0; d < width; d += PIXELS) {
                EACH_SUM(p, v) sum[p][v] = 0;  // A chunk's own sum rounds less.
                for (long key = 0; key < chunk; key++)
                    ACCUMULATE(sum, value_rows[key][d + p], scores[key][v])
                EACH_SUM(p, v)
                    totals[panel][d + p][v] = totals[panel][d + p][v] * shrink[v] + sum[p][v];
            }
        }
    }

    for (int query = 0; query < queries; query++) {
        const float *column = (float *)totals[query / PANEL] + query % PANEL;
        const float total = ((float *)divisor)[query];
        const Place place = MOVED(origin, first + query, 0);
        ROLLED for (int i = 0; i < width; i += LANES) {
            float lanes[LANES];
            UNROLLED for (int n = 0; n < LANES; n++)
                lanes[n] = column[LESSER(i + n, width - 1) * PANEL];
            const values result = GIVES_ZEROS(total) ? 0 : load_lanes(lanes) / total;
            FINISH_AT(result, i, place, LESSER(width - i, LANES));
        }
    }
}
