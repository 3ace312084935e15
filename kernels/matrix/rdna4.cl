// The matrix unit of AMD's RX 9000, behind the interface that unit.cl describes.
//
// The lane layout is that of AMD's Matrix Instruction Calculator, for v_wmma_f32_16x16x16_f16 in
// waves of 32. Lanes l and l + 16 each have eight values of A's row l, and the matching eight of
// B's column l. A sum's order is free, so each takes one chunk. Sum e of lane l is in column
// l % 16, and in row l / 16 * 8 + e.

#define WAVE 32
#define UNIT_PIXELS 16
#define UNIT_COLUMNS 16
#define BY_COLUMN 1

typedef uint4 input_fragment, weight_fragment;

#if EMULATED

INLINE float8 multiply_add(uint4 a, uint4 b, float8 sums, local uint *exchange)
{
    publish((uint8)(a, b), exchange);
#define WHOLE_LINE(operand, l) \
    (float16)(vload_half8(operand, HALVES_OF(l)), vload_half8(operand, HALVES_OF(l + 16)))
#define SUM(e) dot_16(WHOLE_LINE(0, LANE / 16 * 8 + e), WHOLE_LINE(1, LANE % 16))
    return sums + EIGHT(float8, SUM);
#undef SUM
#undef WHOLE_LINE
}

#else

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

INLINE float8 multiply_add(uint4 a, uint4 b, float8 sums, local uint *exchange)
{
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_half8(a), as_half8(b), sums);
}

#endif

INLINE uint4 load_inputs(INPUT_PLACE)
{
    return stage[INPUT_CHUNK(pixel + LANE % 16, k / 8 + LANE / 16)];
}

INLINE uint4 load_weights(WEIGHT_PLACE) { return load_inputs(stage, column, k, exchange); }
#define load_transposed load_inputs

INLINE int pixel_of(int lane, int e) { return lane / 16 * 8 + e; }
INLINE int column_of(int lane, int e) { return lane % 16; }
