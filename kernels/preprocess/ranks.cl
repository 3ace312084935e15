// A number as a key: an unsigned integer that has the same order. Percentiles are found among keys,
// so they are exact for every type, and need no doubles.
//
// BYTES  the size of a SOURCE

#include "common/halves.cl"
#include "common/types.cl"

#define FLOATING (SOURCE >= FLOAT16)
#define SIGNED (!FLOATING && SOURCE % 2)

#if BYTES == 8
typedef ulong key, bits;
#else
typedef uint key;
#if BYTES == 4
typedef uint bits;
#elif BYTES == 2
typedef ushort bits;
#else
typedef uchar bits;
#endif
#endif

// What differences and sums are computed in.
#if SOURCE == FLOAT64
typedef double amount;
#else
typedef float amount;
#endif

#define SIGN ((key)1 << (8 * BYTES - 1))
#define LAST_KEY (SIGN | (SIGN - 1))
#define INFINITE ((key)(BYTES == 2 ? 0x7c00UL : BYTES == 4 ? 0x7f800000UL : 0x7ffUL << 52))

INLINE key key_at(global const uchar *at)
{
    const key raw = *(global const bits *)at;
    return FLOATING ? raw ^ (raw & SIGN ? LAST_KEY : SIGN) : SIGNED ? raw ^ SIGN : raw;
}

// Whether it is not NaN. The keys of NaN lie beyond those of the infinities.
INLINE bool is_ranked(key k) { return !FLOATING || k - (SIGN - 1 - INFINITE) <= 2 * INFINITE + 1; }
INLINE bool is_finite(key k) { return !FLOATING || k - (SIGN - INFINITE) < 2 * INFINITE; }

// A `number` holds any element exactly. A difference is rounded only once, so that large values
// which lie close together keep their detail. `unit` is a power of two that prevents overflow.
#if FLOATING
typedef amount number;

INLINE number number_of(key k)
{
    const bits raw = k ^ (k & SIGN ? SIGN : LAST_KEY);
#if BYTES == 2
    return from_half(raw);
#elif BYTES == 4
    return as_float(raw);
#else
    return as_double(raw);
#endif
}

INLINE amount difference(number a, number b, amount unit) { return a * unit - b * unit; }
INLINE number moved(number a, amount by, amount unit) { return (a * unit + by) / unit; }
#else
typedef key number;

INLINE number number_of(key k) { return k; }

INLINE amount difference(number a, number b, amount unit)
{
    return (BYTES < 4 ? (amount)(int)(a - b) : a < b ? -(amount)(b - a) : (amount)(a - b)) * unit;
}

// `by` is not negative.
INLINE number moved(number a, amount by, amount unit)
{
    const key step = fmin(by / unit + 0.5f, 0x1.fffffep0f * SIGN);
    return add_sat(a, step);
}
#endif
