// Copies a tensor between any two sets of strides. A work item moves one word.
//
// WORD_BYTES      1, 2, 4, 8 or 16; every address is a multiple of it
// SOURCE, TARGET  in place of WORD_BYTES, for a work item that casts one element

#include "common/parameters.cl"

#ifdef TARGET
#include "common/types.cl"
#elif WORD_BYTES == 16
typedef uint4 word;
#elif WORD_BYTES == 8
typedef uint2 word;
#elif WORD_BYTES == 4
typedef uint word;
#elif WORD_BYTES == 2
typedef ushort word;
#else
typedef uchar word;
#endif

#define STEP_ALONG(axis)                                \
    if (shape.axis > 1) {                               \
        const long index = rest % shape.axis;           \
        rest /= shape.axis;                             \
        target_offset += index * target_strides.axis;   \
        source_offset += index * source_strides.axis;   \
    }

// Axes are ordered finest first. Offsets and strides are in bytes; strides may be negative.
kernel void copy_strided(OUTPUT(target), INPUT(source), long8 shape, long8 target_strides,
                         long8 source_strides)
{
    const long x = get_global_id(0), y = get_global_id(1);
    long rest = get_global_id(2);
    STEP_ALONG(s2) STEP_ALONG(s3) STEP_ALONG(s4) STEP_ALONG(s5) STEP_ALONG(s6) STEP_ALONG(s7)

    if (x < shape.s0 && y < shape.s1) {
        target_offset += x * target_strides.s0 + y * target_strides.s1;
        source_offset += x * source_strides.s0 + y * source_strides.s1;
#ifdef TARGET
        cast(FIRST(uchar, target), FIRST(const uchar, source));
#else
        *FIRST(word, target) = *FIRST(const word, source);
#endif
    }
}
