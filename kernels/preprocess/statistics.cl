// Going through a group of a tensor's elements, and turning its statistics into a scaling.
//
// CPU    whether a work item takes neighbouring elements in runs, and not one at a time
// DENSE  whether the finest axis of a group has no gaps, both in the input and in the result

#include "common/parameters.cl"
#include "preprocess/ranks.cl"

// Axes are ordered finest first, with their strides in the input and in the result, in bytes.
#define AXES(name) long8 name##_shape, long8 name##_source, long8 name##_to
// The kept axes tell the groups apart. Each group has `count` elements, along the reduced axes.
#define GROUPS INPUT(x), AXES(kept), AXES(reduced), long count

#define STEP_ALONG(axis)                               \
    if (index < (uint)shape.axis)                      \
        return offset + index * strides.axis;          \
    offset += index % (uint)shape.axis * strides.axis; \
    index /= (uint)shape.axis;

INLINE long offset_of(uint index, long8 shape, long8 strides)
{
    long offset = 0;
    STEP_ALONG(s0) STEP_ALONG(s1) STEP_ALONG(s2) STEP_ALONG(s3)
    STEP_ALONG(s4) STEP_ALONG(s5) STEP_ALONG(s6)
    return offset + index * strides.s7;
}

// The elements of a group that one work item takes: every `step`th one from `begin` to `end`.
typedef struct {
    global const uchar *first;
    long8 shape, from, to;
    uint begin, end, step;
} walk;

#define WALK(group, begin, end, step)                                                  \
    {FIRST(const uchar, x) + offset_of(group, kept_shape, kept_source), reduced_shape, \
     reduced_source, reduced_to, begin, end, step}

INLINE uint run_length(const walk *w, uint i, uint most)
{
    return CPU ? min(min(w->end - i, (uint)w->shape.s0 - i % (uint)w->shape.s0), most) : 1;
}

#define FOR_EACH_RUN(w) FOR_EACH_RUN_UP_TO(w, UINT_MAX)
#define FOR_EACH_RUN_UP_TO(w, most)                                            \
    for (uint i = (w)->begin, n; i < (w)->end && (n = run_length(w, i, most)); \
         i += CPU ? n : (w)->step)

// The statements for each key `k` of the run. They may not have a comma outside brackets.
#define IN_RUN(w, statements)                                                       \
    {                                                                               \
        global const uchar *run = (w)->first + offset_of(i, (w)->shape, (w)->from); \
        const long stride = DENSE ? BYTES : (w)->from.s0;                           \
        for (long j = 0; j < n; j++) {                                              \
            const key k = key_at(run + j * stride);                                 \
            statements                                                              \
        }                                                                           \
    }

// How many elements are not NaN, how many are finite, and the least and the most of those.
typedef struct {
    key least, most;
    uint ranked, finite;
} survey;

#define NO_SURVEY ((survey){LAST_KEY, 0, 0, 0})

INLINE survey both_surveys(survey a, survey b)
{
    return (survey){LESSER(a.least, b.least), GREATER(a.most, b.most), a.ranked + b.ranked,
                    a.finite + b.finite};
}

INLINE survey survey_of(const walk *w)
{
    key least = LAST_KEY, most = 0;
    uint ranked = 0, finite = 0;
    FOR_EACH_RUN(w) IN_RUN(w,
        const key low = is_finite(k) ? k : LAST_KEY;
        const key high = is_finite(k) ? k : 0;
        least = LESSER(low, least);
        most = GREATER(high, most);
        ranked += is_ranked(k);
        finite += is_finite(k);
    )
    return (survey){least, most, ranked, finite};
}

// An element becomes (difference(element, origin, unit) - shift) / span.
typedef struct {
    number origin;
    amount unit, shift, span;
} scaling;

// The least finite value is the origin, and squares of differences neither overflow nor vanish.
INLINE scaling first_scaling(survey s)
{
    if (!s.finite)
        return (scaling){0, 1, 0, 1};
#if FLOATING
    const int most = sizeof(amount) == 8 ? 1000 : 120;
    const amount size = fmax(fabs(number_of(s.least)), fabs(number_of(s.most)));
    return (scaling){number_of(s.least), ldexp((amount)1, -clamp(ilogb(size), -most, most)), 0, 1};
#else
    return (scaling){s.least, BYTES == 8 ? 0x1p-32f : 1, 0, 1};
#endif
}

// The sums of the finite elements' differences from an origin, and of their squares.
typedef struct {
    amount plain, squares;
} sums;

INLINE sums both_sums(sums a, sums b) { return (sums){a.plain + b.plain, a.squares + b.squares}; }

// Kahan's summation. Intel's CPU compiler would cancel `lost` if it could see through it.
#if CPU
#define OPAQUE volatile
#else
#define OPAQUE
#endif

INLINE amount add_exactly(amount total, amount term, amount *lost)
{
    const amount wanted = term + *lost;
    OPAQUE const amount sum = total + wanted;
    OPAQUE const amount taken = sum - total;
    *lost = wanted - taken;
    return sum;
}

INLINE void add_sums(sums *total, sums term, sums *lost)
{
    total->plain = add_exactly(total->plain, term.plain, &lost->plain);
    total->squares = add_exactly(total->squares, term.squares, &lost->squares);
}

INLINE sums sums_of(const walk *w, scaling s)
{
    sums total = {0, 0}, lost = {0, 0};
    FOR_EACH_RUN_UP_TO(w, 64) {  // Longer plain sums would drift.
        amount plain = 0, squares = 0;
        IN_RUN(w,
            const amount d = is_finite(k) ? difference(number_of(k), s.origin, s.unit) : 0;
            plain += d;
            squares += d * d;
        )
        add_sums(&total, (sums){plain, squares}, &lost);
    }
    return total;
}

// The first sums bring the origin close to the mean, so that little cancels in the second ones.
INLINE void centre(scaling *s, sums total, survey all)
{
    if (all.finite)
        s->origin = moved(s->origin, total.plain / all.finite, s->unit);
}

INLINE void standardise(scaling *s, sums total, survey all)
{
    if (all.finite) {
        s->shift = total.plain / all.finite;
        const amount variance = total.squares / all.finite - s->shift * s->shift;
        s->span = variance > 0 ? sqrt(variance) : 1;
    }
}

// A percentile lies `past` the element of some rank, in units of 2^-64 of the way to the next.
typedef struct {
    uint rank;
    ulong past;
} position;

// `quantile` is in units of 2^-62. A position that only its rounding keeps off a rank is put on it.
INLINE position position_of(long quantile, survey all)
{
    const ulong steps = 4 * (ulong)(GREATER(all.ranked, 1) - 1), past = steps * quantile;
    const uint rank = mul_hi(steps, (ulong)quantile);
    const bool on_rank = past + steps <= 2 * steps;
    return on_rank ? (position){rank + (past > steps), 0} : (position){rank, past};
}

// A percentile as the nearer of its two elements, and a shift. An infinite element counts as the
// nearest finite one.
INLINE scaling percentile_at(position at, key below, key above, survey all, amount unit)
{
    const number a = number_of(clamp(below, all.least, all.most)),
                 b = number_of(clamp(above, all.least, all.most));
    const amount gap = difference(b, a, unit);
    return at.past >> 63 ? (scaling){b, unit, -gap * (-at.past * (amount)0x1p-64f), 1}
                         : (scaling){a, unit, gap * (at.past * (amount)0x1p-64f), 1};
}

// The keys are those on either side of the low percentile, and then of the high one.
INLINE scaling stretched(const key *keys, long2 quantiles, survey all)
{
    if (!all.finite)
        return first_scaling(all);
    const amount unit = FLOATING && first_scaling(all).unit < 0x1p-100f ? 0x1p-4f : 1;
    scaling s = percentile_at(position_of(quantiles.x, all), keys[0], keys[1], all, unit);
    const scaling high = percentile_at(position_of(quantiles.y, all), keys[2], keys[3], all, unit);
    s.span = difference(high.origin, s.origin, unit) + (high.shift - s.shift);
    if (s.span > 0)
        return s;
    const amount range = difference(number_of(all.most), number_of(all.least), unit);
    return (scaling){number_of(all.least), unit, 0, range > 0 ? range : 1};
}

INLINE void write_scaled(const walk *w, global uchar *out, scaling s, float missing)
{
    FOR_EACH_RUN(w) {
        global float *to = (global float *)(out + offset_of(i, w->shape, w->to));
        const long step = DENSE ? 1 : w->to.s0 / 4;
        IN_RUN(w,
            const float y = (difference(number_of(k), s.origin, s.unit) - s.shift) / s.span;
            to[j * step] = is_ranked(k) ? y : missing;
        )
    }
}
