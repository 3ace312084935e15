// Loading 16 scattered samples of one row, on a CPU.
//
// Gather instructions are slow on many processors, and slower still with recent microcode. But
// the samples of 16 neighbouring results are usually close together, so one or two wide loads
// fetch them all, and a permutation sorts them into their lanes.

#if LANES == 16

// A CPU driver that compiles for the host gives the compiler's own permutations, and then its
// shuffle() is a scalar loop. Intel's is the other way round.
#if defined(__AVX512F__) && defined(__clang__)
INLINE int16 permute(int16 words, int16 index)
{
    return __builtin_ia32_permvarsi512(words, index);
}
#elif defined(__AVX2__) && defined(__clang__)
INLINE int8 permute_half(int16 words, int8 index)
{
    return (index << 28) < 0 ? __builtin_ia32_permvarsi256(words.hi, index)
                             : __builtin_ia32_permvarsi256(words.lo, index);
}
INLINE int16 permute(int16 words, int16 index)
{
    return (int16)(permute_half(words, index.lo), permute_half(words, index.hi));
}
#else
INLINE int16 permute(int16 words, int16 index)
{
    return shuffle(words, as_uint16(index));
}
#endif

typedef struct __attribute__((packed)) { int value; } unaligned_int;
typedef struct __attribute__((packed)) { int16 value; } unaligned_int16;

INLINE int16 pick(global const uchar *window, int windows, int16 index)
{
    global const unaligned_int16 *words = (global const unaligned_int16 *)window;
    const int16 low = permute(words[0].value, index);
    return windows == 1 ? low : (index & 16) == 0 ? low : permute(words[1].value, index);
}

// The bytes of the units x of a row, `step` bytes each, in the low end of a word.
// No byte outside the row's `size` is read.
//
// With `windows` of 1 or 2, every unit must lie within that many times 64 bytes from the unit
// `first`, and the row must be at least as long. With 0 they may lie anywhere in a row of 4 or more.
INLINE uint16 gather(global const uchar *row, int size, int step, int16 x, int first, int windows)
{
    if (windows) {
        const int start = LESSER(first * step, size - 64 * windows);
        const int16 at = x * step - start;
        const uint16 words = as_uint16(pick(row + start, windows, at >> 2));
        if (step % 4 == 0)
            return words;
        const uint16 shift = as_uint16(at << 3);  // A shift uses only its count's low five bits.
        if (step != 3)
            return words >> shift;
        const uint16 next = as_uint16(pick(row + start, windows, (at >> 2) + 1));
        return words >> shift | next << 1 << ~shift;
    }

    const int16 wanted = x * step, at = step < 4 ? LESSER(wanted, size - 4) : wanted;
    uint offsets[16];
    vstore16(as_uint16(at), 0, offsets);
    // `volatile` keeps the compiler from turning these back into a gather instruction.
#define WORD(lane) ((global const volatile unaligned_int *)(row + offsets[lane]))->value
    const int16 words = (int16)(WORD(0), WORD(1), WORD(2), WORD(3), WORD(4), WORD(5), WORD(6),
                                WORD(7), WORD(8), WORD(9), WORD(10), WORD(11), WORD(12),
                                WORD(13), WORD(14), WORD(15));
#undef WORD
    return as_uint16(words) >> as_uint16((wanted - at) << 3);
}

#endif
