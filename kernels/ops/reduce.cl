// Operators that combine the `n` values along one axis: reductions, running totals, the softmax
// family and layer normalisation. A GPU uses only the running totals, and has reduce_gpu.cl.

#include "ops/combine.cl"

// A long sum is made of parts with this many terms, which round much less.
#define PART 128

// In the kernels for rows, axis 0 is the one that is combined.
#define ALONG_ROW(i, count, start, stop) \
    for (int i = start, count; count = LESSER(n - i, LANES), i < stop; i += LANES)

#define SAMPLE(i, count) VECTOR_AT(x, OFFSET(x, i, at), count)

// Declares `result`, as `term` combined along the row. `term` may use `sample`, `i` and `count`.
#define REDUCE(result, mode, term)                                   \
    values result##_lanes = identity(mode);                          \
    for (int start = 0; start < n; start += PART * LANES) {          \
        values part = identity(mode);                                \
        ALONG_ROW(i, count, start, LESSER(start + PART * LANES, n)) { \
            const values sample = SAMPLE(i, count);                  \
            part = combine(mode, part, only(mode, term, count));     \
        }                                                            \
        result##_lanes = combine(mode, result##_lanes, part);        \
    }                                                                \
    const VALUE result = total(mode, result##_lanes)

#if REDUCE_ROWS

KERNEL void reduce_rows(TENSOR(x), TENSOR(factor), int n, OUTPUTS)
{
    FOR_EACH_ROW(at) {
        REDUCE(result, MODE, TERM(sample, OFFSET(factor, i, at), count));
        FINISH((values)result, 0, at, 1);
    }
}

#elif REDUCE_COLUMNS

// For values that lie far apart, `step` from one another, where neighbouring outputs lie together.
KERNEL void reduce_columns(TENSOR(x), TENSOR(factor), int n, int step, int factor_step, OUTPUTS)
{
    FOR_EACH_OUTPUT(i, at, count) {
        const int first = OFFSET(x, i, at), first_factor = OFFSET(factor, i, at);
        values result = identity(MODE);
        for (int start = 0; start < n; start += PART) {
            values part = identity(MODE);
            for (int k = start; k < LESSER(start + PART, n); k++) {
                const values sample = VECTOR_AT(x, first + k * step, count);
                part = combine(MODE, part, TERM(sample, first_factor + k * factor_step, count));
            }
            result = combine(MODE, result, part);
        }
        FINISH(result, i, at, count);
    }
}

#elif SCAN

// Stores the total so far at each of the `n` steps. Nothing is fused with it.
KERNEL void scan(TENSOR(x), int n, int step, int out_step, OUTPUTS)
{
    FOR_EACH_OUTPUT(i, at, count) {
        values result = identity(MODE);
        for (int k = 0; k < n; k++) {
            const int from = OFFSET(x, i, at) + k * step;
            result = combine(MODE, result, to_values(LOAD(x, from, x_strides.s0, count)));
            STORE(out, OFFSET(out, i, at) + k * out_step, out_strides.s0, count, result);
        }
    }
}

#else

KERNEL void normalise(TENSOR(x), int n, float epsilon, OUTPUTS)
{
    FOR_EACH_ROW(at) {
#if MODE <= LOG_SOFTMAX
#define EXP JOIN(exp_term_, VALUE)
        REDUCE(centre, MAXIMUM, sample);
        REDUCE(sum, SUM, EXP(sample - centre));
        const VALUE factor = MODE == SOFTMAX ? 1 / sum : log(sum);
#define NORMALISED(d) (MODE == SOFTMAX ? EXP(d) * factor : (d) - factor)
#else
#if MODE == STANDARDISE
        REDUCE(sum, SUM, sample);
        const VALUE centre = sum / n;
#else
        const VALUE centre = 0;
#endif
        REDUCE(squares, SUM, (sample - centre) * (sample - centre));
        const VALUE factor = 1 / sqrt(squares / n + epsilon);
#define NORMALISED(d) ((d) * factor)
#endif
        ALONG_ROW(i, count, 0, n) {
            const values difference = SAMPLE(i, count) - centre;
            FINISH(NORMALISED(difference), i, at, count);
        }
    }
}

#endif
