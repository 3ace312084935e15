// Reading and writing a model's tensors, which have up to eight axes and any strides.
//
// Strides and positions count elements, and fit in an int. Lanes run along axis 0, and `at` is a
// position on the other seven. A tensor called `name` has elements of the type `name_type`,
// and `name_access` is one of the modes below.

#include "common/halves.cl"
#include "common/parameters.cl"

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define TENSOR(name) INPUT(name), int8 name##_strides

// How a GPU reaches a tensor's vectors. NVIDIA's compiler makes scalar accesses of vloadn and
// vstoren, so a wide access has to go through a pointer whose type promises the alignment.
#define NARROW 0    // They may have any address and stride. A CPU has only this mode.
#define ALIGNED 1   // They are contiguous and aligned, up to 16 bytes. The last may be partial.
#define WHOLE 2     // As ALIGNED, but even a partial vector may be accessed whole.
#define REPEATED 3  // All lanes have the same element.

// An error that only the device can find. The host looks the code up, and the first one stays.
#define FAULT(name) global int *name##_status, int name##_code
#define REPORT(name) atomic_cmpxchg(name##_status, 0, name##_code)

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define VECTOR(type) WIDE(type)

INLINE int offset_at(int8 strides, int8 at)
{
    const int4 sum = strides.lo * at.lo + strides.hi * at.hi;
    return (sum.x + sum.y) + (sum.z + sum.w);
}

#define OFFSET(name, i, at) ((i) * name##_strides.s0 + offset_at(name##_strides, at))

// One element, or `count` of them that lie `stride` apart. Unused lanes may hold anything.
#define READ(name, offset) JOIN(read_, name##_type)(FIRST(const name##_type, name) + (offset))
#define LOAD_AT(name, pointer, stride, count) \
    JOIN(load_, name##_type)(pointer, stride, count, name##_access)
#define LOAD(name, offset, stride, count) \
    LOAD_AT(name, FIRST(const name##_type, name) + (offset), stride, count)
#define STORE(name, offset, stride, count, value)                                 \
    JOIN(store_, name##_type)(FIRST(name##_type, name) + (offset), stride, count, \
                              name##_access, value)

#define IS_WIDE(access, count) (access == WHOLE || (access == ALIGNED && count == LANES))
#define ALIGNED_TYPE(type) type __attribute__((aligned(LESSER(16, sizeof(type)))))

// On a GPU the loops have constant lengths, which keeps their arrays in registers.
#define DEFINE_ACCESS(T)                                                                  \
    typedef ALIGNED_TYPE(WIDE(T)) aligned_##T;                                            \
                                                                                          \
    INLINE T read_##T(global const T *p) { return *p; }                                   \
                                                                                          \
    INLINE WIDE(T) load_##T(global const T *p, int stride, int count, int access)         \
    {                                                                                     \
        if (IS_WIDE(access, count))                                                       \
            return *(global const aligned_##T *)p;                                        \
        if (access == NARROW && (LANES == 1 || (stride == 1 && count == LANES)))          \
            return load_lanes(p);                                                         \
        if (access == REPEATED || (access == NARROW && stride == 0))                      \
            return (WIDE(T))*p;                                                           \
        T lanes[LANES];                                                                   \
        for (int k = 0; k < LANES; k++)                                                   \
            lanes[k] = p[LESSER(k, count - 1) * (access == NARROW ? stride : 1)];         \
        return load_lanes(lanes);                                                         \
    }                                                                                     \
                                                                                          \
    INLINE void store_##T(global T *p, int stride, int count, int access, WIDE(T) value)  \
    {                                                                                     \
        if (IS_WIDE(access, count)) {                                                     \
            *(global aligned_##T *)p = value;                                             \
        } else if (access == NARROW && (LANES == 1 || (stride == 1 && count == LANES))) { \
            store_lanes(value, p);                                                        \
        } else {                                                                          \
            T lanes[LANES];                                                               \
            store_lanes(value, lanes);                                                    \
            for (int k = 0; k < (CPU ? count : LANES); k++)                               \
                if (k < count)                                                            \
                    p[k * (access == NARROW ? stride : 1)] = lanes[k];                    \
        }                                                                                 \
    }

// Half is only a type for storage, and is moved as bits. Eight of them move as four words, which
// are put together with shifts: NVIDIA's compiler splits an access to a ushort8, also after a cast.
DEFINE_ACCESS(ushort)

INLINE float read_half(global const half *p) { return vload_half(0, p); }

INLINE real load_half(global const half *p, int stride, int count, int access)
{
#if LANES == 1
    return read_half(p);
#else
#if LANES == 8
    if (IS_WIDE(access, count)) {
        const uint4 pairs = *(global const uint4 *)p;
        ushort8 bits;
        bits.even = convert_ushort4(pairs);
        bits.odd = convert_ushort4(pairs >> 16);
        return from_half(bits);
    }
#endif
    return from_half(load_ushort((global const ushort *)p, stride, count, access));
#endif
}

INLINE void store_half(global half *p, int stride, int count, int access, real value)
{
    const WIDE(ushort) bits = to_half(value);
#if LANES == 8
    if (IS_WIDE(access, count)) {
        *(global uint4 *)p = upsample(bits.odd, bits.even);
        return;
    }
#endif
    store_ushort((global ushort *)p, stride, count, access, bits);
}

// The bits of eight halves, with zeros in place of all but the first `count`.
INLINE uint4 first_halves(uint4 pairs, int count)
{
    const int4 even = (int4)(0, 2, 4, 6);
    return pairs & (as_uint4(even < count) >> 16 | as_uint4(even + 1 < count));
}

// Reports a finite value that half would turn into infinity, and gives the largest half instead.
INLINE real within_half(real value, int count, FAULT(overflow))
{
    const real size = fabs(value);
    const integer beyond = size >= 65520.0f & size < INFINITY & LANE_IDS < count;
    if (!any_lane(beyond))
        return value;
    REPORT(overflow);
    return beyond ? copysign((real)65504.0f, value) : value;
}

// A negative exponent gives what the division would, truncated.
INLINE long integer_power(long base, long exponent)
{
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    ulong result = 1, factor = base;
    for (ulong bits = abs(exponent); bits; bits >>= 1, factor *= factor)
        result *= bits & 1 ? factor : 1;
    return result;
}
