// The matrix unit of Intel's Arc A, behind the interface that unit.cl describes.
//
// The lane layout is that of the extension cl_intel_subgroup_matrix_multiply_accumulate, for
// sub-groups of 8. Word m of lane l holds A[m][2l] and A[m][2l + 1]. The lane has all of B's column
// l, and the sums of that column. Here A is the transposed weights, so that a lane has one pixel.

#define WAVE 8
#define UNIT_PIXELS 8
#define UNIT_COLUMNS 8
#define BY_COLUMN 0

typedef uint8 input_fragment, weight_fragment;

#if EMULATED

INLINE float8 multiply_add(uint8 inputs, uint8 weights, float8 sums, local uint *exchange)
{
    publish(weights, exchange);
#define WORD(l) WORDS_OF(l)[m]
    float own[8];
    for (int m = 0; m < 8; m++)
        own[m] = dot_16(halves_in(EIGHT(uint8, WORD)), halves_in(inputs));
#undef WORD
    return sums + vload8(0, own);
}

#else

#define UNIT_KERNEL __attribute__((intel_reqd_sub_group_size(WAVE)))

// Older compilers have this function, but do not declare it.
float8 __attribute__((overloadable)) intel_sub_group_f16_f16_matrix_mad_k16(int8, int8, float8);

INLINE float8 multiply_add(uint8 inputs, uint8 weights, float8 sums, local uint *exchange)
{
    return intel_sub_group_f16_f16_matrix_mad_k16(as_int8(weights), as_int8(inputs), sums);
}

#endif

INLINE uint8 load_inputs(INPUT_PLACE) { return rows_of(stage, pixel + LANE, k); }

INLINE uint8 load_weights(WEIGHT_PLACE)
{
    const uint row = k + 2 * LANE;
    return interleaved(stage[WEIGHT_CHUNK(row, column / 8, columns)],
                       stage[WEIGHT_CHUNK(row + 1, column / 8, columns)]);
}

INLINE uint8 load_transposed(INPUT_PLACE)
{
#define WORD(m) ((local const uint *)(stage + INPUT_CHUNK(pixel + m, k / 8 + LANE / 4)))[LANE % 4]
    return EIGHT(uint8, WORD);
#undef WORD
}

INLINE int pixel_of(int lane, int e) { return lane; }
INLINE int column_of(int lane, int e) { return e; }
