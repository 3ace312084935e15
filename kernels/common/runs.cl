// Loading and storing a run of neighbouring values on a GPU, up to 16 bytes at a time.
//
// NVIDIA's compiler splits vload4 and vstore4 into scalar accesses. Only a pointer to a vector
// gives a wide one, and that pointer must be aligned. Every size and position within a run is a
// constant once these functions are inlined, so their branches and arrays vanish.

#include "common/lanes.cl"

// In place of a value's position in its run, for a value that is in none.
#define ALONE (-1)

// The statement for each `i` below `count`, which is at most 16. Whatever a pragma says, Intel's
// compiler unrolls a loop with many loads too late to keep the loop's array in registers.
#define UNROLL(i, count, statement)                                           \
    UNROLL_4(i, 0, count, statement) UNROLL_4(i, 4, count, statement)         \
    UNROLL_4(i, 8, count, statement) UNROLL_4(i, 12, count, statement)
#define UNROLL_4(i, n, count, statement)                                      \
    UNROLL_1(i, n, count, statement) UNROLL_1(i, n + 1, count, statement)     \
    UNROLL_1(i, n + 2, count, statement) UNROLL_1(i, n + 3, count, statement)
#define UNROLL_1(i, n, count, statement) if (n < (count)) { const int i = n; statement; }

// The bytes of each access to a run of `size` bytes: the largest power of two that divides it.
#define ACCESS_BYTES(size) LESSER((size) & -(size), 16)

// Whether a run of `size` bytes may start at `start`, and at any multiple of `pitch` from there.
INLINE bool is_aligned(global const uchar *start, long pitch, int size)
{
    return (((uint)(size_t)start | (uint)pitch) & (ACCESS_BYTES(size) - 1)) == 0;
}

// The bits of the value that has `bytes` from byte `at` of an aligned run. This loads the values
// around it too, and the compiler makes one load of all the calls that ask for those.
INLINE uint load_from_run(global const uchar *run, int size, int at, int bytes)
{
    const int access = ACCESS_BYTES(size), within = at % access;
    run += at - within;
    uint word;
    if (access == 16) {
        const uint4 four = *(global const uint4 *)run;
        word = within < 4 ? four.s0 : within < 8 ? four.s1 : within < 12 ? four.s2 : four.s3;
    } else if (access == 8) {
        const uint2 two = *(global const uint2 *)run;
        word = within < 4 ? two.s0 : two.s1;
    } else {
        word = access == 4 ? *(global const uint *)run
               : access == 2 ? *(global const ushort *)run
                             : *run;
    }
    return word >> 8 * (within % 4) & UINT_MAX >> (32 - 8 * bytes);
}

// The word that starts with the first of these values, which have `bytes` each.
INLINE uint word_of(const uint *values, int bytes)
{
    return bytes == 4   ? values[0]
           : bytes == 2 ? values[0] | values[1] << 16
                        : values[0] | values[1] << 8 | values[2] << 16 | values[3] << 24;
}

// Stores an aligned run of `count` values, which have `bytes` each and no bits above those.
INLINE void store_run(global uchar *run, const uint *values, int count, int bytes)
{
    const int size = count * bytes, access = ACCESS_BYTES(size), per_word = 4 / bytes;
#pragma unroll
    for (int i = 0; i < size / access; i++) {
        const uint *next = values + i * access / bytes;
#define WORD(n) word_of(next + n * per_word, bytes)
        if (access == 16)
            ((global uint4 *)run)[i] = (uint4)(WORD(0), WORD(1), WORD(2), WORD(3));
        else if (access == 8)
            ((global uint2 *)run)[i] = (uint2)(WORD(0), WORD(1));
        else if (access == 4)
            ((global uint *)run)[i] = WORD(0);
        else if (access == 2)
            ((global ushort *)run)[i] = bytes == 2 ? next[0] : next[0] | next[1] << 8;
        else
            run[i] = next[0];
#undef WORD
    }
}

// A filter's first taps for the pixels from `entry` on. On a GPU that is one pixel, which is either
// ALONE or at `place` in a run of `length` pixels.
INLINE integer load_starts(global const int *entry, int place, int length)
{
#if LANES == 1
    if (place != ALONE) {
        global const uchar *run = (global const uchar *)(entry - place);
        return as_int(load_from_run(run, 4 * length, 4 * place, 4));
    }
#endif
    return load_lanes(entry);
}

// Likewise for the weights of one tap.
INLINE real load_weights(global const float *entry, int place, int length)
{
#if LANES == 1
    if (place != ALONE)
        return as_float(load_starts((global const int *)entry, place, length));
#endif
    return load_lanes(entry);
}
