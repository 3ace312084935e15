// What the kernels of all operators share: which work item has which outputs, and what happens to
// an output once it has been computed.
//
// The compiler generates the fused element-wise operators, as the function `fused`. That takes a
// kernel's values, and may load further tensors, which EACH_FUSED lists after `out`. The compiler
// also defines the tensors' types, VALUE as the type that the kernel computes in, and the LOWEST
// and HIGHEST of that. It defines CHECKED as 1 if `out` is half, and its values may overflow.
//
// CPU         whether a work item has many vectors of LANES outputs, and not just one
// CONTIGUOUS  whether, in `out` and the fused tensors, every vector is whole and lies side by side
// GROUP       the size of a work group, in the kernels that use one
//
// A program is for one kernel, whose name in capitals is defined as 1.

#include "ops/access.cl"
#include "ops/functions.cl"

#define PLACE_FIELD(name) int name;
#define PLACE_OFFSET(name) .name = offset_at(name##_strides, where),
#define PLACE_MOVED(name) .name = from.name + x * name##_strides.s1 + y * name##_strides.s2,

// Reads from a fused tensor, at the output `i` of the row at `place`.
#define LANE_STEP(name) \
    (name##_access == REPEATED ? 0 : CONTIGUOUS || name##_access != NARROW ? 1 : name##_strides.s0)
#define FUSED_LOAD(name) LOAD(name, place.name + i * LANE_STEP(name), LANE_STEP(name), count)

GENERATED

typedef VECTOR(VALUE) values;
#define to_values VECTOR(JOIN(convert_, VALUE))

INLINE Place place_of(int8 where, FUSED_PARAMETERS) { return (Place){EACH_FUSED(PLACE_OFFSET)}; }

INLINE Place moved(Place from, int x, int y, FUSED_PARAMETERS)
{
    return (Place){EACH_FUSED(PLACE_MOVED)};
}

INLINE void finish(values value, int i, Place place, int count, FUSED_PARAMETERS)
{
    count = CONTIGUOUS ? LANES : count;
    VECTOR(out_value) result = fused(value, i, place, count, FUSED_ARGUMENTS);
#if CHECKED
    result = within_half(result, count, overflow_status, overflow_code);
#endif
    STORE(out, place.out + i * LANE_STEP(out), LANE_STEP(out), count, result);
}

// A place is a position as an offset in each of those tensors, which is cheaper to move along.
#define PLACE_OF(at) place_of(at, FUSED_ARGUMENTS)
#define MOVED(place, x, y) moved(place, x, y, FUSED_ARGUMENTS)
#define FINISH_AT(value, i, place, count) finish(value, i, place, count, FUSED_ARGUMENTS)
#define FINISH(value, i, at, count) FINISH_AT(value, i, PLACE_OF(at), count)

// Whether `value` beats `other`. NaN always does.
#define LARGER(value, other) ((value) > (other) || (value) != (value))
#define SMALLER(value, other) ((value) < (other) || (value) != (value))

// The same for floats, in fewer instructions. A NaN in either sets all the bits, which is NaN again.
#define LARGER_FLOAT(a, b) WIDE(as_float)(WIDE(as_int)(GREATER(a, b)) | isunordered(a, b))

// A row is the outputs along axis 0. Rows are numbered with axis 1 running fastest.
INLINE int8 position(uint row, int8 shape)
{
    int8 at = 0;
#define ALONG(axis)                  \
    if (shape.axis > 1) {            \
        at.axis = row % shape.axis;  \
        row /= shape.axis;           \
    }
    ALONG(s1) ALONG(s2) ALONG(s3) ALONG(s4) ALONG(s5) ALONG(s6) ALONG(s7)
#undef ALONG
    return at;
}

// The position of `row`, given that of the row before.
INLINE int8 next_position(int8 at, int row, int8 shape)
{
    return at.s1 + 1 < shape.s1 ? at + (int8)(0, 1, 0, 0, 0, 0, 0, 0) : position(row, shape);
}

// On a CPU, a work item has `band` rows, or a `piece` of one.
#define OUTPUTS int8 shape, int rows, int band, int piece, FUSED_PARAMETERS

#if CPU

// These keep Intel's compiler from vectorising across work items or looping over them, which takes
// it long.
#define KERNEL kernel __attribute__((vec_type_hint(float16), reqd_work_group_size(1, 1, 1)))

#define UNROLLED _Pragma("unroll")
// Left to itself, the compiler vectorises a short loop with gathers and scatters, which are slow.
#define ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")

#define FOR_EACH_ROW(at)                                                \
    int row = get_global_id(1) * band;                                  \
    const int last_row = row + LESSER(band, rows - row);                \
    for (int8 at = position(row, shape); row < last_row; at = next_position(at, ++row, shape))

// The last vector of a row overlaps the one before it, so only a short row leaves lanes unused.
// Single values get a plain loop, because LLVM 15 vectorises the other form wrongly.
#if LANES == 1
#define FOR_EACH_VECTOR(i, count) for (int i = first; i < stop; i++)
#else
#define FOR_EACH_VECTOR(i, count) \
    for (int next = first, i; i = LESSER(next, stop - count), next < stop; next += LANES)
#endif

#define FOR_EACH_OUTPUT(i, at, count)                                             \
    const int count = LESSER(shape.s0, LANES), first = get_global_id(0) * piece;  \
    const int stop = shape.s0 - first < 2 * piece ? shape.s0 : first + piece;     \
    FOR_EACH_ROW(at) FOR_EACH_VECTOR(i, count)

#else

#define KERNEL kernel

#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

// Finds the vector of outputs that has this number. Vectors are numbered along the rows.
#define OPEN_VECTOR(number, i, at, count)                                 \
    const uint across = (shape.s0 + LANES - 1) / LANES;                   \
    const int i = (number) % across * LANES, row = (number) / across;     \
    const int count = LANES == 1 ? 1 : LESSER(shape.s0 - i, LANES);       \
    const int8 at = position(row, shape)

#define FOR_EACH_OUTPUT(i, at, count)       \
    const uint item = work_id(0);           \
    OPEN_VECTOR(item, i, at, count);        \
    if (row < rows)

#endif
