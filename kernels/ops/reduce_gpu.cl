// Reductions, the softmax family and layer normalisation, on a GPU.
//
// A `team` of work items has each row or column. Each member sums up its own values, and the work
// group then merges those summaries in one reduction. The members of a row's team lie side by side,
// as the row's values do. Those of a column's team have the neighbouring columns' between them.

#include "ops/combine.cl"

#define SOFT (MODE == SOFTMAX || MODE == LOG_SOFTMAX)

#if REDUCE_COLUMNS

typedef values summary;

INLINE summary merge(summary a, summary b) { return combine(MODE, a, b); }

#elif REDUCE_ROWS

typedef VALUE summary;

INLINE summary merge(summary a, summary b) { return COMBINE(MODE, a, b); }

#elif SOFT

// The largest value, and the sum of the exponentials of the values less that.
typedef JOIN(VALUE, 2) summary;

// A member's own values may all be masked with minus infinity, when the row's are not.
#define WEIGHT(value, largest) exp((value) - (largest == LOWEST ? 0 : largest))

INLINE summary merge(summary a, summary b)
{
    const VALUE top = COMBINE(MAXIMUM, a.s0, b.s0);
    return (summary)(top, a.s1 * WEIGHT(a.s0, top) + b.s1 * WEIGHT(b.s0, top));
}

#else

// The mean, the sum of the squared distances from it, and the count. They merge as in the parallel
// form of Welford's algorithm, so a large mean costs no precision.
typedef JOIN(VALUE, 3) summary;

INLINE summary merge(summary a, summary b)
{
    const VALUE count = a.s2 + b.s2, distance = b.s0 - a.s0, shift = distance * (b.s2 / count);
    return (summary)(a.s0 + shift, a.s1 + b.s1 + shift * distance * a.s2, count);
}

#endif

INLINE summary merge_team(summary own, local summary *shared, int member, int team, int apart)
{
    const int id = get_local_id(0);
    shared[id] = own;
    for (int gap = team / 2; gap; gap /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (member < gap)
            shared[id] = merge(shared[id], shared[id + gap * apart]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared[id - member * apart];
}

// The work items beyond the last row or column repeat that one, as they have to keep the barriers.
#define ROWS int n, int rows, int team, int8 shape, FUSED_PARAMETERS
#define OPEN_ROW(at)                                                            \
    local summary shared[GROUP];                                                \
    const uint member = get_global_id(0) % team, row = get_global_id(0) / team; \
    const int8 at = position(LESSER(row, rows - 1), shape);                     \
    const int first = OFFSET(x, 0, at)

#define EACH_VECTOR(i, count) \
    for (int i = member * LANES, count; count = LESSER(n - i, LANES), i < n; i += team * LANES)
#define SAMPLE(i, count) VECTOR_AT(x, first + (i) * LANE_STEP(x), count)

// Declares `result`, as `term` combined over a member's values. It may use `sample`, `i`, `count`.
#define REDUCE(result, mode, term)                                                     \
    values result##_lanes = identity(mode);                                            \
    _Pragma("unroll 2") EACH_VECTOR(i, count) {                                        \
        const values sample = SAMPLE(i, count);                                        \
        result##_lanes = combine(mode, result##_lanes, only(mode, term, count));       \
    }                                                                                  \
    const VALUE result = total(mode, result##_lanes)

#if REDUCE_COLUMNS

// The `n` values of an output lie `step` apart. There are `vectors` vectors of outputs.
kernel void reduce_columns(TENSOR(x), TENSOR(factor), int n, int step, int factor_step, int vectors,
                           int team, int8 shape, FUSED_PARAMETERS)
{
    local summary shared[GROUP];
    const uint apart = GROUP / team, member = get_local_id(0) / apart;
    const uint number = get_global_id(0) / GROUP * apart + get_local_id(0) % apart;
    OPEN_VECTOR(LESSER(number, vectors - 1), i, at, count);
    const int first = OFFSET(x, i, at), first_factor = OFFSET(factor, i, at);
    values own = identity(MODE);
#pragma unroll 2
    for (int k = member; k < n; k += team) {
        const values sample = VECTOR_AT(x, first + k * step, count);
        own = combine(MODE, own, TERM(sample, first_factor + k * factor_step, count));
    }
    const values whole = merge_team(own, shared, member, team, apart);
    if (member == 0 && number < vectors)
        FINISH(whole, i, at, count);
}

#elif REDUCE_ROWS

kernel void reduce_rows(TENSOR(x), TENSOR(factor), ROWS)
{
    OPEN_ROW(at);
    const int first_factor = OFFSET(factor, 0, at);
    REDUCE(own, MODE, TERM(sample, first_factor + i * LANE_STEP(factor), count));
    const VALUE whole = merge_team(own, shared, member, team, 1);
    if (member == 0 && row < rows)
        FINISH((values)whole, 0, at, 1);
}

#else

kernel void normalise(TENSOR(x), float epsilon, ROWS)
{
    OPEN_ROW(at);
#if SOFT
    REDUCE(largest, MAXIMUM, sample);
    REDUCE(sum, SUM, WEIGHT(sample, largest));
    const summary whole = merge_team((summary)(largest, sum), shared, member, team, 1);
    const VALUE factor = MODE == SOFTMAX ? 1 / whole.s1 : log(whole.s1);
#define NORMALISED(d) (MODE == SOFTMAX ? exp(d) * factor : (d) - factor)
#else
    int own = 0;
    EACH_VECTOR(i, count) own += count;
#if MODE == STANDARDISE
    REDUCE(sum, SUM, sample);
    const VALUE mean = sum / own;
#else
    const VALUE mean = 0;
#endif
    REDUCE(squares, SUM, (sample - mean) * (sample - mean));
    const summary whole = merge_team((summary)(mean, squares, own), shared, member, team, 1);
    const VALUE factor = 1 / sqrt(whole.s1 / n + epsilon);
#define NORMALISED(d) ((d) * factor)
#endif
    if (row < rows)
        EACH_VECTOR(i, count) FINISH(NORMALISED(SAMPLE(i, count) - whole.s0), i, at, count);
}

#endif
