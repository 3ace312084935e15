// Many crops of one frame, from boxes that are on the device. The host cannot plan for boxes that
// it has not seen, so this file works out what the host does for a whole frame.
//
// FILTER     0: nearest, 1: linear, 2: cubic, 3: area
// ANTIALIAS  0 for OpenCV's meaning of the filter, 1 for Pillow's
// ON_CPU     whether the device is a CPU, whichever shape of kernel it is given

#include "common/views.cl"
#include "preprocess/tensor_write.cl"

// Where a position falls exactly between two pixels, those libraries go by the rounding of
// doubles. That is repeated if the device has them; otherwise the exact answer stands.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

enum { NEAREST, LINEAR, CUBIC, AREA };
enum { STRETCH, LETTERBOX, CROP };
enum { CENTER, CENTER_FLOOR, TOP_LEFT };

typedef struct {
    int frame_width, width, height, transposed;
    rectangle bounds;
    decoding decode;
    encoding encode;
    int backwards_x, backwards_y, fit, align, cover_width, cover_height;
} crop_plan;

// One axis of one crop: `source` pixels from `origin` are resized to `target`, and the first
// `skipped` of those are cut off.
typedef struct {
    int origin, source, target, skipped, backwards, enlarging;
    // Dividing for these where the pixels are made would halve the SIMD width on Intel's GPUs.
    float scale, per_filter_width;
} span;

INLINE float filter_width(float scale) { return ANTIALIAS ? GREATER(scale, 1.0f) : 1.0f; }

INLINE span span_of(int origin, int source, int target, int skipped, int backwards, int enlarging)
{
    const float scale = (float)source / target;
    return (span){origin, source, target, skipped, backwards, enlarging,
                  scale, 1.0f / filter_width(scale)};
}

// round(length * (a / b)); or with `divides`, round(length / (b / a)).
INLINE int scaled(int length, int a, int b, bool divides)
{
    const long twice = 2L * length * a + b;
    const int up = twice / (2L * b);
    if (twice % (2L * b))
        return up;
#ifdef cl_khr_fp64
    return (int)rint(divides ? length / ((double)b / a) : length * ((double)a / b));
#else
    return up & ~1;
#endif
}

INLINE int2 resized(global const crop_plan *p, int2 size)
{
    const int2 cover = {p->cover_width, p->cover_height};
    if (p->fit == STRETCH)
        return cover;
    const bool wide = (long)size.x * cover.y > (long)size.y * cover.x;
    if (p->fit == LETTERBOX)
        return wide ? (int2)(cover.x, max(scaled(size.y, cover.x, size.x, false), 1))
                    : (int2)(max(scaled(size.x, cover.y, size.y, false), 1), cover.y);
    if (p->width == p->height)
        return convert_int2_sat(convert_long2(size) * cover.x / min(size.x, size.y));
    return wide ? (int2)(scaled(size.x, cover.y, size.y, true), cover.y)
                : (int2)(cover.x, scaled(size.y, cover.x, size.x, true));
}

INLINE int placed(global const crop_plan *p, int spare)
{
    if (p->align == TOP_LEFT)
        return 0;
    // Cutting off an odd number, torchvision rounds the half to even.
    return spare / 2 - (spare < 0 && p->align == CENTER && (-spare & 3) == 3);
}

// Fills in a canvas's content and both spans. An empty box leaves the content empty.
INLINE void open_crop(global const crop_plan *p, float4 box, rectangle *content, span *x, span *y)
{
    const rectangle b = p->bounds;
    const float2 low = {b.left, b.top}, high = low + (float2)(b.width, b.height);
    bool used = !any(isnan(box)) && all(box.lo != box.hi);
    box = used ? box : (float4)0.0f;
    const int2 corner = convert_int2(clamp(floor(fmin(box.lo, box.hi)), low, high));
    int2 source = convert_int2(clamp(ceil(fmax(box.lo, box.hi)), low, high)) - corner;
    used = used && source.x > 0 && source.y > 0;
    source = max(source, (int2)1);

    int2 target = resized(p, p->transposed ? source.yx : source);
    const int2 at = {placed(p, p->width - target.x), placed(p, p->height - target.y)};
    const int2 start = max(at, (int2)0), stop = min(at + target, (int2)(p->width, p->height));
    *content =
        (rectangle){start.x, start.y, used * (stop.x - start.x), used * (stop.y - start.y)};

    const int2 skipped = p->transposed ? (start - at).yx : start - at;
    target = p->transposed ? target.yx : target;
    const int enlarging = target.x > source.x || target.y > source.y;
    *x = span_of(corner.x, source.x, target.x, skipped.x, p->backwards_x, enlarging);
    *y = span_of(corner.y, source.y, target.y, skipped.y, p->backwards_y, enlarging);
}

INLINE int tap_count(span s)
{
    if (FILTER == NEAREST)
        return 1;
    if (FILTER == AREA)
        return s.enlarging && !ANTIALIAS ? 2 : (s.source - 1) / s.target + 2;
    return ANTIALIAS ? (int)(2 * FILTER * filter_width(s.scale)) + 1 : 2 * FILTER;
}

INLINE int opencv_nearest(span s, int i)
{
#ifdef cl_khr_fp64
    if ((long)i * s.source % s.target == 0)
        return (int)(i * (1 / ((double)s.target / s.source)));
#endif
    return (long)i * s.source / s.target;
}

INLINE int pillow_nearest(span s, int i)
{
#ifdef cl_khr_fp64
    // Whole steps add up exactly. Others must be added in order, or they round differently, and
    // Intel's CPU compiler reorders a sum unless it is volatile.
    if ((2L * i + 1) * s.source % (2L * s.target) == 0 && s.source % s.target) {
        const double step = (double)s.source / s.target;
#if ON_CPU
        volatile
#endif
        double position = step / 2;
        while (i--)
            position += step;
        return (int)position;
    }
#endif
    return (2L * i + 1) * s.source / (2L * s.target);
}

// The first pixel whose centre a result covers, and the one after the last.
INLINE int2 pillow_box(span s, int i)
{
#pragma OPENCL FP_CONTRACT OFF
    const long centre = (2L * i + 1) * s.source + s.target, reach = max(s.source, s.target);
    const long2 edges = {centre - reach, centre + reach};
#ifdef cl_khr_fp64
    if (edges.x % (2L * s.target) == 0 || edges.y % (2L * s.target) == 0) {
        const double scale = (double)s.source / s.target, width = GREATER(scale, 1.0);
        const double middle = (i + 0.5) * scale;
        const int start = (int)(middle - width / 2 + 0.5), stop = (int)(middle + width / 2 + 0.5);
        return (int2)(start + ((start - middle + 0.5) * (1 / width) <= -0.5),
                      stop - ((stop - 1 - middle + 0.5) * (1 / width) > 0.5));
    }
#endif
    return convert_int2(edges / (2L * s.target));
}

// The first tap of a result. `phase` is what tap_weight() needs to know about it.
INLINE int first_tap(span s, int result, float *phase)
{
    const int i = result + s.skipped;
    if (FILTER == NEAREST) {
        *phase = 0.0f;
        return ANTIALIAS ? pillow_nearest(s, i) : opencv_nearest(s, i);
    }
    if (FILTER == AREA && ANTIALIAS) {  // Phase counts the taps.
        const int2 box = pillow_box(s, i);
        *phase = box.y - box.x;
        return box.x;
    }
    if (FILTER == AREA && s.enlarging) {  // Phase is the weight of the second tap.
        const int start = opencv_nearest(s, i);
        const long over = (i + 1L) * s.source - (start + 1L) * s.target;
        *phase = over > 0 ? (float)(over % s.source) / s.source : 0.0f;
        return start;
    }
    if (FILTER == AREA) {  // Phase is how far into the first tap its footprint starts.
        *phase = (float)((long)i * s.source % s.target) / s.target;
        return (long)i * s.source / s.target;
    }
    // Phase is the distance from the result's centre to the first tap. A float finds that tap,
    // and the exact remainder keeps the distance precise however far out it is.
    const int start = (int)floor((i + 0.5f) * s.scale + 0.5f - FILTER * filter_width(s.scale));
    *phase = ((2L * start + 1) * s.target - (2L * i + 1) * s.source) / (2.0f * s.target);
    return start;
}

INLINE real tap_weight(span s, integer start, real phase, int tap)
{
    const real k = (real)(float)tap, zero = (real)0.0f;
    real weight;
    if (FILTER == NEAREST) {
        weight = (real)1.0f;
    } else if (FILTER == AREA && ANTIALIAS) {
        weight = k < phase ? (real)1.0f : zero;
    } else if (FILTER == AREA && s.enlarging) {
        weight = tap ? phase : 1.0f - phase;
    } else if (FILTER == AREA) {
        const real right = phase + s.scale;
        weight = limit(LESSER(k + 1.0f, right) - GREATER(k, phase), 0.0f, 1.0f);
    } else {
        const real signed_distance = (phase + k) * (ANTIALIAS ? s.per_filter_width : 1.0f);
        const real d = GREATER(signed_distance, -signed_distance);
        const float a = ANTIALIAS ? -0.5f : -0.75f;
        if (FILTER == LINEAR)
            weight = GREATER(1.0f - d, zero);
        else
            weight = d < 1.0f   ? ((a + 2.0f) * d - (a + 3.0f)) * d * d + 1.0f
                     : d < 2.0f ? a * (((d - 5.0f) * d + 8.0f) * d - 4.0f)
                                : zero;
        // Pillow cuts a filter off at the edge, where OpenCV repeats the last pixel.
        if (ANTIALIAS)
            weight = (start + tap >= 0) & (start + tap < s.source) ? weight : zero;
    }
    return weight;
}

INLINE integer stored_position(span s, integer position)
{
    position = GREATER(position, 0);
    position = LESSER(position, s.source - 1);
    return s.origin + (s.backwards ? s.source - 1 - position : position);
}

#if LANES == 1
#define FIRST_LANE(vector) (vector)
#else
#define FIRST_LANE(vector) (vector).s0
#endif

FRAME_INLINE colour filter_crop(TAKE_FRAME, span x, span y, int2 taps, integer left, real phase_x,
                                int top, float phase_y, int2 first, int windows)
{
    colour sum = BLACK;
    real total = (real)0.0f;
    for (int i = 0; i < taps.x; i++) {
        const integer columns = stored_position(x, left + i);
        const real across = tap_weight(x, left, phase_x, i);
        // A column at a time: one running sum of millions of taps would lose whole levels.
        colour column = BLACK;
        real down = (real)0.0f;
        for (int j = 0; j < taps.y; j++) {
            const int row = FIRST_LANE(stored_position(y, (integer)(top + j)));
            const real weight = tap_weight(y, (integer)top, (real)phase_y, j);
            column = add_weighted(column, read_pixels(GIVE_FRAME(f), columns, row, first, windows),
                                  weight);
            down += weight;
        }
        sum = add_weighted(sum, column, across);
        total += down * across;
    }
    return ANTIALIAS || FILTER == AREA ? add_weighted(BLACK, sum, 1.0f / total) : sum;
}

// Box `n`, as corners. If there is a `count`, the boxes from that number on are empty.
INLINE float4 box_at(view boxes, view count, long n)
{
    if (present(count) && n >= *(global const int *)count.data)
        return 0.0f;
    return (float4)(read_at(boxes, n, 0, 0, 0), read_at(boxes, n, 1, 0, 0),
                    read_at(boxes, n, 2, 0, 0), read_at(boxes, n, 3, 0, 0));
}

// Crop `n` of the batch that starts at `first`. Its content is not known yet.
INLINE canvas canvas_at(global const crop_plan *p, global element *first, long n)
{
    return (canvas){first + n * CHANNELS * p->width * p->height,
                    p->width, p->height, {0, 0, 0, 0}, p->transposed, p->encode};
}
