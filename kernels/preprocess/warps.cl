// Many warps of one frame, from matrices that are on the device. As in OpenCV, whole coordinates
// are the centres of pixels, and a filter's taps that fall outside the frame read the padding.
//
// TAPS  along each axis: 1 for nearest, 2 for linear, 4 for cubic

#include "preprocess/scattered_read.cl"
#include "preprocess/tensor_write.cl"
#include "preprocess/warp_inverse.cl"

typedef struct {
    int frame_width, width, height, matrix_rows;
    int left, top, right, bottom;  // The first and last pixels that may be read.
    decoding decode;
    encoding encode;
    float outside[3];  // The padding, as read_pixels() would give it.
} warp_plan;

INLINE inverse inverse_at(global const warp_plan *p, view matrices, view count, long n)
{
    return invert(matrices, p->matrix_rows, count, n, (int2)(p->width, p->height),
                  (float2)(p->left, p->top), (float2)(p->right, p->bottom));
}

// Warp `n` of the batch that starts at `first`.
INLINE canvas canvas_at(global const warp_plan *p, global element *first, long n)
{
    return (canvas){first + n * CHANNELS * p->width * p->height,
                    p->width, p->height, {0, 0, p->width, p->height}, 0, p->encode};
}

// The taps of some results along one axis of the frame, which has the pixels `low` to `high`.
typedef struct {
    integer first;
    real fraction;    // How far the position is beyond the pixel before it.
    integer reached;  // Whether any of the frame's pixels has weight.
    int low, high;
} taps;

INLINE taps taps_at(real position, int origin, int low, int high)
{
    const int reach = TAPS == 4 ? 2 : 1;
    const float before = low - origin - reach, after = high - origin + reach;
    position = limit(position, before, after);
    if (TAPS == 1)
        position = floor(position + 0.5f);
    const real whole = floor(position);
    return (taps){to_integer(whole) + (origin + 1 - reach), position - whole,
                  (position > before) & (position < after), low, high};
}

INLINE integer tap_position(taps t, int tap)
{
    const integer position = GREATER(t.first + tap, t.low);
    return LESSER(position, t.high);
}

INLINE integer is_inside(taps t, int tap) { return tap_position(t, tap) == t.first + tap; }

INLINE real tap_weight(real fraction, int tap)
{
    if (TAPS < 4)
        return TAPS == 1 ? (real)1.0f : tap ? fraction : 1.0f - fraction;
    const float a = -0.75f;
    const real d = tap < 2 ? fraction + (float)(1 - tap) : (float)(tap - 1) - fraction;
    return tap == 1 || tap == 2 ? ((a + 2.0f) * d - (a + 3.0f)) * d * d + 1.0f
                                : a * (((d - 5.0f) * d + 8.0f) * d - 4.0f);
}

INLINE colour or_outside(global const warp_plan *p, integer inside, colour value)
{
    return (colour){inside ? value.r : (real)p->outside[0], inside ? value.g : (real)p->outside[1],
                    inside ? value.b : (real)p->outside[2]};
}

FRAME_INLINE colour filter_warp(TAKE_FRAME, global const warp_plan *p, taps x, taps y)
{
    colour sum = BLACK;
    for (int j = 0; j < TAPS; j++) {
        colour row = BLACK;
        for (int i = 0; i < TAPS; i++) {
            const colour value =
                read_scattered(GIVE_FRAME(f), tap_position(x, i), tap_position(y, j));
            row = add_weighted(row, or_outside(p, is_inside(x, i), value),
                               tap_weight(x.fraction, i));
        }
        sum = add_weighted(sum, or_outside(p, is_inside(y, j), row), tap_weight(y.fraction, j));
    }
    return sum;
}

INLINE pixels or_padding(const canvas *c, integer shown, pixels value)
{
    const pixels pad = padding(c);
#if ELEMENT >= 2 && LANES > 1
    const WIDE(char) mask = WIDE(convert_char)(shown);
#else
    const integer mask = shown;
#endif
    return (pixels){mask ? value.c0 : pad.c0, mask ? value.c1 : pad.c1, mask ? value.c2 : pad.c2};
}

INLINE real evaluate(linear_form form, real u, float v)
{
    return form.u * u + (form.v * v + form.one);
}

// x / w. Intel's GPUs round a division correctly in so much code that two of them halve the SIMD
// width. So both coordinates share one reciprocal, and Markstein's correction by the exact
// remainder gives the same bits as dividing.
INLINE real quotient(real x, real w)
{
#if LANES == 1
    const float reciprocal = 1.0f / w, rough = x * reciprocal;
    const float close = fma(fma(-rough, w, x), reciprocal, rough);
    return fma(fma(-close, w, x), reciprocal, close);
#else
    return x / w;
#endif
}

// Where the tensor's pixels from (u, v) on look, and whether they see any of the frame.
typedef struct {
    taps x, y;
    integer shown;
} sight;

INLINE sight look(global const warp_plan *p, const inverse *m, int u, int v)
{
    const real columns = to_real(u + LANE_IDS), w = evaluate(m->w, columns, v);
    const taps x = taps_at(quotient(evaluate(m->x, columns, v), w), m->origin_x, p->left, p->right);
    const taps y = taps_at(quotient(evaluate(m->y, columns, v), w), m->origin_y, p->top, p->bottom);
    return (sight){x, y, (w > 0.0f) & x.reached & y.reached};
}

FRAME_INLINE pixels warp_pixels(TAKE_FRAME, global const warp_plan *p, const canvas *c, sight s)
{
    if (!any_lane(s.shown))
        return padding(c);
    return or_padding(c, s.shown, finish(f, c, filter_warp(GIVE_FRAME(f), p, s.x, s.y)));
}
