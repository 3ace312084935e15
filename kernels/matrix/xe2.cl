// The matrix unit of Intel's Arc B and Lunar Lake, behind the interface that unit.cl describes.
//
// The lane layout is that of the extension cl_intel_subgroup_matrix_multiply_accumulate, for
// sub-groups of 16. Half m of lane l is A[m][l]. The lane has all of B's column l, and the sums of
// that column. Here A is the transposed weights, so that a lane has one pixel.

#define WAVE 16
#define UNIT_PIXELS 16
#define UNIT_COLUMNS 8
#define BY_COLUMN 0

typedef uint8 input_fragment;
typedef uint4 weight_fragment;

#if EMULATED

INLINE float8 multiply_add(uint8 inputs, uint4 weights, float8 sums, local uint *exchange)
{
    publish((uint8)(weights, weights), exchange);
    float own[16];
    vstore16(halves_in(inputs), 0, own);
    for (int l = 0; l < 16; l++)
        sums += vload_half8(0, HALVES_OF(l)) * own[l];
    return sums;
}

#else

#define UNIT_KERNEL __attribute__((intel_reqd_sub_group_size(WAVE)))

// Older compilers have this function, but do not declare it.
float8 __attribute__((overloadable)) intel_sub_group_f16_f16_matrix_mad_k16(short8, int8, float8);

INLINE float8 multiply_add(uint8 inputs, uint4 weights, float8 sums, local uint *exchange)
{
    return intel_sub_group_f16_f16_matrix_mad_k16(as_short8(weights), as_int8(inputs), sums);
}

#endif

INLINE uint8 load_inputs(INPUT_PLACE) { return rows_of(stage, pixel + LANE, k); }

INLINE uint4 load_weights(WEIGHT_PLACE)
{
    return stage[WEIGHT_CHUNK(k + LANE, column / 8, columns)];
}

INLINE uint4 load_transposed(INPUT_PLACE)
{
#define HALF(m) ((local const ushort *)(stage + INPUT_CHUNK(pixel + m, k / 8 + LANE / 8)))[LANE % 8]
    return as_uint4(EIGHT(ushort8, HALF));
#undef HALF
}

INLINE int pixel_of(int lane, int e) { return lane; }
INLINE int column_of(int lane, int e) { return e; }
