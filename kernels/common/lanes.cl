// Types that let one piece of code serve both shapes of kernel.
//
// LANES  1 for a GPU, where a work item makes one value and the hardware does the vectorising;
//        4 or 8 for a GPU's work item that moves 16 bytes of floats or halves at a time;
//        16, 8 or 4 for a CPU, where a work item makes a vector of neighbouring values at a time

// The CPU drivers need forced inlining for their speed, and Oclgrind needs it to run at all. Mesa's
// rusticl, which has Clang write SPIR-V without optimising, is spared it: in a loop of constant
// length, version 25.0 computes `s = f(s)` wrongly if `s` is a structure and `f` is forced inline.
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#if (defined(__SPIRV32__) || defined(__SPIRV64__)) && !defined(__OPTIMIZE__)
#define INLINE static inline
#else
#define INLINE ALWAYS_INLINE
#endif

#if LANES == 1
typedef float real;
typedef int integer;
#define WIDE(name) name
#define LANE_IDS 0
#define load_lanes(pointer) (*(pointer))
#define store_lanes(value, pointer) (*(pointer) = (value))
#elif LANES == 4
typedef float4 real;
typedef int4 integer;
#define WIDE(name) name##4
#define LANE_IDS ((int4)(0, 1, 2, 3))
#define load_lanes(pointer) vload4(0, pointer)
#define store_lanes(value, pointer) vstore4(value, 0, pointer)
#elif LANES == 8
typedef float8 real;
typedef int8 integer;
#define WIDE(name) name##8
#define LANE_IDS ((int8)(0, 1, 2, 3, 4, 5, 6, 7))
#define load_lanes(pointer) vload8(0, pointer)
#define store_lanes(value, pointer) vstore8(value, 0, pointer)
#else
typedef float16 real;
typedef int16 integer;
#define WIDE(name) name##16
#define LANE_IDS ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
#define load_lanes(pointer) vload16(0, pointer)
#define store_lanes(value, pointer) vstore16(value, 0, pointer)
#endif

#define to_real WIDE(convert_float)
#define to_integer WIDE(convert_int)

// get_global_id, for a value that decides an early return. Intel's CPU compiler turns such a test
// into loop bounds, at times the wrong way round, unless it cannot see what the value is.
INLINE int work_id(int axis)
{
    const size_t id = get_global_id(axis);
    return id ^ id >> 31;
}

// Unlike min, max and clamp, these are one instruction each on every CPU driver.
// Where the first argument is NaN, they give the second.
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

INLINE real limit(real value, float low, float high)
{
    value = GREATER(value, low);
    return LESSER(value, high);
}

INLINE bool any_lane(integer condition)
{
#if LANES == 1
    return condition;
#elif LANES == 4
    const int2 two = condition.lo | condition.hi;
    return two.x | two.y;
#else
#if LANES == 8
    const int8 eight = condition;
#else
    const int8 eight = condition.lo | condition.hi;
#endif
    const long2 two = as_long2(eight.lo | eight.hi);
    return two.x | two.y;
#endif
}

// The kind is 0 for float32, 1 for float16, or 2 for int32.
INLINE float read_kind(global const uchar *at, int kind)
{
    return kind == 0   ? *(global const float *)at
           : kind == 1 ? vload_half(0, (global const half *)at)
                       : *(global const int *)at;
}

// Rounds a value below 2^22 in size to the nearest integer, ties to even.
INLINE integer nearest_integer(real value)
{
    const float shift = 0x1.8p23f;
    return WIDE(as_int)(value + shift) - as_int(shift);
}
