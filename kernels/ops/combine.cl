// The ways in which the values along an axis are combined.
//
// MODE   one of those below
// TERMS  of a reduction: 0 for the values of `x`, 1 for their squares, or 2 for their products with
//        those of `factor`

#include "ops/outputs.cl"

#define SUM 0
#define PRODUCT 1
#define MAXIMUM 2
#define MINIMUM 3
#define SOFTMAX 4
#define LOG_SOFTMAX 5
#define STANDARDISE 6
#define ROOT_MEAN_SQUARE 7

#define COMBINE(mode, a, b)                        \
    (mode == SUM       ? (a) + (b)                 \
     : mode == PRODUCT ? (a) * (b)                 \
     : mode == MAXIMUM ? (LARGER(a, b) ? (a) : (b)) \
                       : (SMALLER(a, b) ? (a) : (b)))

INLINE VALUE identity(int mode)
{
    return mode == SUM ? 0 : mode == PRODUCT ? 1 : mode == MAXIMUM ? LOWEST : HIGHEST;
}

INLINE values combine(int mode, values a, values b) { return COMBINE(mode, a, b); }

// Combines the lanes of a vector.
INLINE VALUE total(int mode, values all)
{
#if LANES == 1
    return all;
#else
#if LANES == 16
    const JOIN(VALUE, 8) eight = COMBINE(mode, all.lo, all.hi);
    const JOIN(VALUE, 4) four = COMBINE(mode, eight.lo, eight.hi);
#elif LANES == 8
    const JOIN(VALUE, 4) four = COMBINE(mode, all.lo, all.hi);
#else
    const JOIN(VALUE, 4) four = all;
#endif
    const JOIN(VALUE, 2) two = COMBINE(mode, four.lo, four.hi);
    return COMBINE(mode, two.x, two.y);
#endif
}

// Makes the lanes from `count` on harmless. On a GPU, a loop of constant length needs no memory.
INLINE values only(int mode, values value, int count)
{
    if (LANES == 1 || count == LANES)
        return value;
    VALUE lanes[LANES];
    store_lanes(value, lanes);
    for (int k = CPU ? count : 0; k < LANES; k++)
        if (k >= count)
            lanes[k] = identity(mode);
    return load_lanes(lanes);
}

// The vector of a tensor that starts at `offset`, along axis 0.
#define VECTOR_AT(name, offset, count) to_values(LOAD(name, offset, LANE_STEP(name), count))

// What a reduction combines, given a vector of `x` and where that of `factor` starts.
#if TERMS == 2
#define TERM(sample, offset, count) ((sample) * VECTOR_AT(factor, offset, count))
#else
#define TERM(sample, offset, count) (TERMS ? (sample) * (sample) : (sample))
#endif
