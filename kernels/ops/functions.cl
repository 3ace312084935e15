// Division, exp, erf and tanh in single precision.
//
// A GPU has instructions for these. A CPU's driver calls a library, which costs a fused kernel its
// registers, and is slow on PoCL. The coefficients minimise the largest relative error. With the
// rounding, it is below 2e-7 for exp and 5e-7 for the other two.

#include "common/lanes.cl"

#define exp_term_double exp

// One step of Newton's method, after which a quotient that a float can hold is exact.
INLINE real refined_quotient(real a, real b, real quotient)
{
    const real better = quotient + fma(-quotient, b, a) / b;
    return isfinite(better) && better != quotient ? better : quotient;
}

// Floor(a / b) would be one too low if a division that is not correctly rounded fell short.
#if INEXACT_DIVISION
#define divide_float(a, b) refined_quotient(a, b, (a) / (b))
#else
#define divide_float(a, b) ((a) / (b))
#endif

#if LANES == 1

#define exp_float exp
#define exp_term_float exp
#define erf_float erf
#define tanh_float tanh

#else

// Unlike `limit`, this keeps NaN.
INLINE real within_limits(real x, float low, float high)
{
    x = low > x ? low : x;
    return high < x ? high : x;
}

// x is n * log(2) + r, for a whole n. This gives exp(r), and n + 127 in the low bits of `exponent`.
INLINE real exp_of_remainder(real x, integer *exponent)
{
    const float shift = 0x1.8p23f + 127;
    const real shifted = x * M_LOG2E_F + shift, n = shifted - shift;
    *exponent = WIDE(as_int)(shifted);
    // log(2) in two parts. The first is short, so that its multiples are exact.
    const real r = x - n * 0.693359375f + n * 2.12194440e-4f, square = r * r;
    const real high = 1.38146128e-3f * square + (8.36871006e-3f * r + 4.16683890e-2f);
    return (high * square + (1.66665211e-1f * r + 4.99999940e-1f)) * square + (r + 1);
}

INLINE real exp_float(real x)
{
    integer exponent;
    const real fraction = exp_of_remainder(within_limits(x, -104, 89), &exponent);
    // 2^n in two factors, so that the result overflows and underflows as it should.
    const integer both = exponent + 127, first = both >> 1;
    return fraction * WIDE(as_float)(first << 23) * WIDE(as_float)(both - first << 23);
}

// For a term of a sum that is at least 1. It gives 0 below 1e-38, and infinity above 2e38.
INLINE real exp_term_float(real x)
{
    integer exponent;
    const real fraction = exp_of_remainder(within_limits(x, -88, 89), &exponent);
    return fraction * WIDE(as_float)(exponent << 23);
}

INLINE real erf_float(real x)
{
    x = within_limits(x, -4, 4);
    const real t = x * x;
    real above = (2.06647132e-6f * t + 2.85061920e-4f) * t + 3.73834139e-3f;
    above = ((above * t + 5.26680648e-2f) * t + 1.89666733e-1f) * t + 1.12837911f;
    real below = (3.82699873e-5f * t + 1.15737470e-3f) * t + 1.49142668e-2f;
    below = ((below * t + 1.13818921e-1f) * t + 5.01420557e-1f) * t + 1;
    return within_limits(x * above / below, -1, 1);
}

INLINE real tanh_float(real x)
{
    x = within_limits(x, -10, 10);
    const real t = x * x;
    real above = (1.33544829e-8f * t + 2.06089499e-5f) * t + 3.49558005e-3f;
    above = (above * t + 1.33810192e-1f) * t + 1;
    real below = (7.77648381e-7f * t + 3.28562135e-4f) * t + 2.58769505e-2f;
    below = (below * t + 4.67143357e-1f) * t + 1;
    return within_limits(x * above / below, -1, 1);
}

#endif
