// The matrix unit of AMD's RX 7000, behind the interface that unit.cl describes.
//
// The lane layout is that of AMD's Matrix Instruction Calculator, for v_wmma_f32_16x16x16_f16 in
// waves of 32. Lane l has all of A's row and of B's column l % 16, so both halves of the wave have
// the same. Its sum e is in that column, and in row 2e + l / 16.

#define WAVE 32
#define UNIT_PIXELS 16
#define UNIT_COLUMNS 16
#define BY_COLUMN 1

typedef uint8 input_fragment, weight_fragment;

#if EMULATED

INLINE float8 multiply_add(uint8 a, uint8 b, float8 sums, local uint *exchange)
{
    publish(a, exchange);
    const int side = LANE / 16;
#define SUM(e) dot_16(vload_half16(0, HALVES_OF(16 * side + 2 * e + side)), halves_in(b))
    return sums + EIGHT(float8, SUM);
#undef SUM
}

#else

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

INLINE float8 multiply_add(uint8 a, uint8 b, float8 sums, local uint *exchange)
{
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16(a), as_half16(b), sums);
}

#endif

INLINE uint8 load_inputs(INPUT_PLACE) { return rows_of(stage, pixel + LANE % 16, k); }
INLINE uint8 load_weights(WEIGHT_PLACE) { return load_inputs(stage, column, k, exchange); }
#define load_transposed load_inputs

INLINE int pixel_of(int lane, int e) { return 2 * e + lane / 16; }
INLINE int column_of(int lane, int e) { return lane % 16; }
