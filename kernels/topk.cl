// The k highest scores of each row, in falling order, and their indices.
//
// HALF  whether the scores are float16; they are computed on as float32

INLINE float read_score(global const uchar *at)
{
#if HALF
    return vload_half(0, (global const half *)at);
#else
    return *(global const float *)at;
#endif
}

// A million small shares would vanish in a plain float sum.
INLINE void add_compensated(real value, real *sum, real *lost)
{
    const real term = value - *lost, next = *sum + term;
    *lost = next - *sum - term;
    *sum = next;
}

#define PARAMETERS                                                                       \
    global const uchar *scores, long offset, long outer_stride, long inner_stride,       \
    long inner_rows, long stride, int n, int k, int softmax, global ulong *all_keys,     \
    global uchar *values, long values_offset, global uchar *indices, long indices_offset

#define SCORE(i) read_score(scores + (i) * stride)

#define OPEN_ROW(row)                                                                    \
    scores += offset + row / inner_rows * outer_stride + row % inner_rows * inner_stride; \
    global ulong *keys = all_keys + row * k;                                             \
    global float *row_values = (global float *)(values + values_offset) + row * k;       \
    global int *row_indices = (global int *)(indices + indices_offset) + row * k

#if LANES == 1

INLINE ulong key_at(global const uchar *scores, long stride, uint i)
{
    return make_key(SCORE(i), i);
}

// For GPUs: a work group a row.
kernel void topk(PARAMETERS)
{
    local selection state;
    local float sums[GROUP];
    const long row = get_group_id(0);
    const uint id = get_local_id(0);
    OPEN_ROW(row);

    select_keys(&state, scores, stride, n, k, keys);
    sort_keys(keys, k);

    const float top = SCORE(index_of(keys[0]));
    float sum = 0.0f, lost = 0.0f;
    for (uint i = id, stop = softmax ? n : 0; i < stop; i += GROUP)
        add_compensated(counted_share(SCORE(i), top), &sum, &lost);
    sums[id] = sum;
    for (uint gap = GROUP / 2; gap; gap /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (id < gap)
            sums[id] += sums[id + gap];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint i = id; i < k; i += GROUP) {
        const uint index = index_of(keys[i]);
        row_values[i] = softmax ? share(SCORE(index), top) / sums[0] : SCORE(index);
        row_indices[i] = index;
    }
}

#else

INLINE float sum_of_shares(global const uchar *scores, long stride, int n, float top)
{
    float16 sums = 0.0f, lost = 0.0f;
    for (int start = 0; start < n; start += 16) {
        float lanes[16];
        for (int i = 0; i < 16; i++)
            lanes[i] = start + i < n ? SCORE(start + i) : NAN;
        const float16 x = vload16(0, lanes);
        add_compensated(x != x ? 0.0f : x == top ? 1.0f : exp(x - top), &sums, &lost);
    }
    const float8 eight = sums.lo + sums.hi;
    return dot(eight.lo + eight.hi, (float4)1.0f);
}

// For CPUs: a work item a row, with the best k so far in a heap.
kernel void topk(PARAMETERS, long rows)
{
    const long row = work_id(0);
    if (row >= rows)
        return;
    OPEN_ROW(row);

    for (int i = 0; i < k; i++)
        keys[i] = make_key(SCORE(i), i);
    make_heap(keys, k);
    float weakest = SCORE(index_of(keys[0]));
    for (int i = k; i < n; i++) {
        const float score = SCORE(i);
        if (!(score <= weakest) && score == score) {
            sift_down(keys, k, 0, make_key(score, i));
            weakest = SCORE(index_of(keys[0]));
        }
    }
    sort_heap(keys, k);

    const float top = SCORE(index_of(keys[0]));
    const float sum = softmax ? sum_of_shares(scores, stride, n, top) : 1.0f;
    for (int i = 0; i < k; i++) {
        const uint index = index_of(keys[i]);
        row_values[i] = softmax ? share(SCORE(index), top) / sum : SCORE(index);
        row_indices[i] = index;
    }
}

#endif
