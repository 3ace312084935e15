// Ranking scores. A key is a score and its index in one integer, such that the larger key has
// the higher score or, in a tie, the lower index. Keys are unique, so any sort gives one order.
//
// GROUP  the size of a work group, a power of two, in the kernels that use one

// NaN ranks below everything, and the two zeros are equal.
INLINE uint rank_of(float score)
{
    const uint bits = score == 0.0f ? 0 : as_uint(score);
    return score != score ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE ulong make_key(float score, uint index) { return (ulong)rank_of(score) << 32 | ~index; }
INLINE uint index_of(ulong key) { return ~(uint)key; }

INLINE float score_of(ulong key)
{
    const uint rank = key >> 32;
    return as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank);
}

// A score's share before normalising. Comparing first makes infinite scores share equally.
INLINE float share(float score, float top) { return score == top ? 1.0f : exp(score - top); }

// NaN is left out of the sum.
INLINE float counted_share(float score, float top)
{
    return score == score ? share(score, top) : 0.0f;
}

#if LANES == 1

// Key i of a row, which the program that selects keys defines.
INLINE ulong key_at(global const uchar *row, long stride, uint i);

typedef struct {
    ulong threshold;
    uint counts[256], found, wanted;
} selection;

// A whole work group copies the k largest of n keys to `chosen`, in no order; k may be 0. It finds
// the k-th a byte at a time, by counting.
INLINE void select_keys(local selection *s, global const uchar *row, long stride, uint n, uint k,
                        global ulong *chosen)
{
    const uint id = get_local_id(0);
    if (id == 0) {
        s->found = 0;
        s->wanted = k;
        s->threshold = 0;
    }
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (uint digit = id; digit < 256; digit += GROUP)
            s->counts[digit] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        // Once `wanted` is 0, the keys from the threshold up are exactly k.
        uint left = s->wanted;
        const ulong prefix = s->threshold >> shift >> 8;
        for (uint i = id, stop = left ? n : 0; i < stop; i += GROUP) {
            const ulong digits = key_at(row, stride, i) >> shift;
            if (digits >> 8 == prefix)
                atomic_inc(&s->counts[digits & 255]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (id == 0 && left) {
            uint digit = 255;
            for (; s->counts[digit] < left; digit--)
                left -= s->counts[digit];
            s->threshold = (prefix << 8 | digit) << shift;
            s->wanted = s->counts[digit] == left ? 0 : left;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (uint i = id, stop = k ? n : 0; i < stop; i += GROUP) {
        const ulong key = key_at(row, stride, i);
        if (key >= s->threshold)
            chosen[atomic_inc(&s->found)] = key;
    }
}

// A whole work group sorts `count` keys, largest first. This is the bitonic network in which
// every exchange goes the same way, so `count` need not be a power of two.
INLINE void sort_keys(global ulong *keys, uint count)
{
    for (uint block = 1; block < count; block *= 2) {
        for (uint gap = block; gap; gap /= 2) {
            barrier(CLK_GLOBAL_MEM_FENCE);
            for (uint pair = get_local_id(0); pair < count; pair += GROUP) {
                const uint i = 2 * pair - (pair & (gap - 1));
                const uint j = gap == block ? i ^ (2 * gap - 1) : i + gap;
                if (j < count && keys[i] < keys[j]) {
                    const ulong lower = keys[i];
                    keys[i] = keys[j];
                    keys[j] = lower;
                }
            }
        }
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
}

#else

// Restores a heap that has its smallest key on top, after `key` takes the place `at`.
INLINE void sift_down(global ulong *heap, uint count, uint at, ulong key)
{
    for (uint child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (key <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

INLINE void make_heap(global ulong *keys, uint count)
{
    for (uint at = count / 2; at--;)
        sift_down(keys, count, at, keys[at]);
}

// Leaves the largest key first.
INLINE void sort_heap(global ulong *heap, uint count)
{
    while (count-- > 1) {
        const ulong key = heap[count];
        heap[count] = heap[0];
        sift_down(heap, count, 0, key);
    }
}

#endif
