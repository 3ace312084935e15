// For attention_gpu.cl: a square product in portable code. A work item has ROWS by 4 columns.
//
// The inputs lie in local memory by row, and the weights of one step by their own rows.

#if !UNIT

#define ATTENTION_KERNEL kernel
#define WEIGHT_QUADS (STEP * PITCH / 4)
#define ROWS_APART (GROUP / (SIDE / 4))
#define ROWS (SIDE / ROWS_APART)

typedef float8 operands;
#define to_operands
#define FETCH_AT(name, offset, count)                                                              \
    ((count) > 0 ? first_lanes(LOAD(name, offset, name##_strides.s0, LESSER(count, LANES)), count) \
                 : (float8)0)

INLINE float8 first_lanes(float8 run, int count)
{
    return select((float8)0, run, (LANE_IDS - count) >> 31);
}

INLINE void put_inputs(local float4 *tile, uint row, uint k, float8 run)
{
    tile[(row * PITCH + k) / 4] = run.lo, tile[(row * PITCH + k) / 4 + 1] = run.hi;
}

INLINE void put_keys(local float4 *weights, int column, int k, float8 run)
{
    float lanes[LANES];
    vstore8(run, 0, lanes);
    EACH(n, LANES) ((local float *)weights)[(k + n) * PITCH + column] = lanes[n];
}

INLINE void put_values(local float4 *weights, int k, int column, const float8 *rows)
{
    EACH(n, LOADS) put_inputs(weights, k + n, column, rows[n]);
}

INLINE void multiply(float4 *sums, local const float4 *inputs, local const float4 *weights)
{
    const uint across = get_local_id(0) % (SIDE / 4), down = get_local_id(0) / (SIDE / 4);
#pragma unroll 1
    for (int k = 0; k < STEP / 4; k++) {
        float4 rows[4];
        EACH(n, 4) rows[n] = weights[(4 * k + n) * (PITCH / 4) + across];
        EACH(m, ROWS) {
            const float4 four = inputs[(down + m * ROWS_APART) * (PITCH / 4) + k];
            sums[m] += four.x * rows[0], sums[m] += four.y * rows[1];
            sums[m] += four.z * rows[2], sums[m] += four.w * rows[3];
        }
    }
}

#define OPEN_SUMS(sums) float4 sums[ROWS]
#define CLEAR(sums) EACH(m, ROWS) sums[m] = 0
#define MULTIPLY(sums, inputs, k, weights, of_keys) multiply(sums, inputs + (k) / 4, weights)
#define PUT_SUMS(tile, sums) \
    EACH(m, ROWS) tile[(id / (SIDE / 4) + m * ROWS_APART) * (PITCH / 4) + id % (SIDE / 4)] = sums[m]

#endif
