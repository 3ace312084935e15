// For attention_gpu.cl: a square product on a matrix unit.
//
// The inputs lie in two stages, one after the other. The keys are staged as inputs are.

#if UNIT

#include "matrix/unit.cl"

#define ATTENTION_KERNEL MATRIX_KERNEL
#define WEIGHT_QUADS (SIDE * CHUNKS)
#define WAVE_COLUMNS (WAVE == 32 ? 32 : 16)
#define WAVE_PIXELS (SIDE * SIDE / (GROUP / WAVE) / WAVE_COLUMNS)
#define WAVE_PIXEL ((uint)get_local_id(0) / WAVE / (SIDE / WAVE_COLUMNS) * WAVE_PIXELS)
#define WAVE_COLUMN ((uint)get_local_id(0) / WAVE % (SIDE / WAVE_COLUMNS) * WAVE_COLUMNS)
#define DOWN (WAVE_PIXELS / UNIT_PIXELS)
#define ACROSS (WAVE_COLUMNS / UNIT_COLUMNS)

typedef uint4 operands;

INLINE uint4 to_operands(float8 run)
{
    const ushort8 bits = to_half(run);
    return upsample(bits.odd, bits.even);
}

#define FETCH_AT(name, offset, count) \
    fetch(FIRST(const half, name) + (offset), name##_strides.s0, count, name##_access)

INLINE uint4 fetch(global const half *from, int stride, int count, int access)
{
    if (access == WHOLE)
        return first_halves(count > 0 ? *(global const uint4 *)from : (uint4)0, count);
    return access == ALIGNED && count >= LANES ? *(global const uint4 *)from
                                               : gather_chunk(from, stride, count);
}

INLINE void put_inputs(local float4 *tile, uint row, uint k, uint4 run)
{
    ((local uint4 *)tile)[k / STEP * SIDE * CHUNKS + INPUT_CHUNK(row, k % STEP / 8)] = run;
}

#define put_keys put_inputs

INLINE void put_values(local float4 *weights, uint k, uint column, const uint4 *rows)
{
    EACH(n, LOADS / TOGETHER)
        store_weights((local uint4 *)weights, SIDE, k + n * TOGETHER, column / 8,
                      rows + n * TOGETHER);
}

INLINE void multiply(float8 *sums, local const uint4 *inputs, local const uint4 *weights,
                     bool of_keys, local uint *exchange)
{
    EACH_FRAGMENT(part, STEP / UNIT_DEPTH) {
        const int k = part * UNIT_DEPTH;
        weight_fragment b[ACROSS];
        EACH_FRAGMENT(n, ACROSS) {
            const int column = WAVE_COLUMN + n * UNIT_COLUMNS;
            b[n] = of_keys ? load_transposed(weights, column, k, exchange)
                           : load_weights(weights, SIDE, k, column, exchange);
        }
        EACH_FRAGMENT(m, DOWN) {
            const input_fragment a = load_inputs(inputs, WAVE_PIXEL + m * UNIT_PIXELS, k, exchange);
            EACH_FRAGMENT(n, ACROSS)
                sums[m * ACROSS + n] = multiply_add(a, b[n], sums[m * ACROSS + n], exchange);
        }
    }
}

#define OPEN_SUMS(sums) \
    EXCHANGE;           \
    float8 sums[DOWN * ACROSS]
#define CLEAR(sums) EACH(f, DOWN * ACROSS) sums[f] = 0
#define MULTIPLY(sums, inputs, k, weights, of_keys)                          \
    multiply(sums, (local const uint4 *)inputs + (k) / STEP * SIDE * CHUNKS, \
             (local const uint4 *)weights, of_keys, exchange)
#define PUT_SUMS(tile, sums)                                                              \
    EACH(m, DOWN) EACH(n, ACROSS) EACH(e, 8)                                              \
        ((local float *)tile)[(WAVE_PIXEL + m * UNIT_PIXELS + pixel_of(LANE, e)) * PITCH  \
                              + WAVE_COLUMN + n * UNIT_COLUMNS + column_of(LANE, e)] =    \
            sum_of(sums[m * ACROSS + n], e)

#endif
