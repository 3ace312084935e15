// Reading one type of number, and writing another as NumPy casts.
//
// SOURCE, TARGET  a type's place in NUMBERS, in plans/strided.py. TARGET may be left out

#include "common/lanes.cl"

#define BOOL 0
#define UINT16 4
#define UINT32 6
#define UINT64 8
#define FLOAT16 9
#define FLOAT64 11

#if SOURCE == FLOAT64 || TARGET == FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// How each type is stored.
#define STORED_0 uchar
#define STORED_1 char
#define STORED_2 uchar
#define STORED_3 short
#define STORED_4 ushort
#define STORED_5 int
#define STORED_6 uint
#define STORED_7 long
#define STORED_8 ulong
#define STORED_9 ushort
#define STORED_10 float
#define STORED_11 double
#define STORED_AS(number) STORED_##number
#define STORED(type) STORED_AS(type)

#if SOURCE == FLOAT16
typedef float source_value;
#else
typedef STORED(SOURCE) source_value;
#endif

INLINE source_value read_source(global const uchar *at)
{
#if SOURCE == BOOL
    return *at != 0;
#elif SOURCE == FLOAT16
    return vload_half(0, (global const half *)at);
#else
    return *(global const source_value *)at;
#endif
}

#ifdef TARGET
// A float becomes an integer by dropping its fraction, and an integer that is too large wraps.
INLINE void cast(global uchar *to, global const uchar *from)
{
    global STORED(TARGET) *target = (global STORED(TARGET) *)to;
    const source_value value = read_source(from);
#if SOURCE == TARGET
    *target = *(global const STORED(SOURCE) *)from;
#elif TARGET == BOOL
    *target = value != 0;
#elif TARGET == FLOAT16 && SOURCE == FLOAT64
    // Some drivers round to a float first. If that is made odd, the second rounding is still right.
    const float near = value;
    const int inexact = near != value && isfinite(near), beyond = fabs(near) > fabs(value);
    vstore_half(as_float(as_int(near) - (inexact & beyond) | inexact), 0, (global half *)to);
#elif TARGET == FLOAT16
    vstore_half((float)value, 0, (global half *)to);
#elif SOURCE < FLOAT16 || TARGET > FLOAT16
    *target = value;
#elif TARGET == UINT64
    *target = value < 0 ? (ulong)(long)value : (ulong)value;
#elif TARGET >= UINT32
    *target = (long)value;
#else
    *target = (int)value;
#endif
}
#endif
