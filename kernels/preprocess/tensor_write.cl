// Writing pixels into one image of a model's input.
//
// CHANNELS     1 for grey, or 3
// BGR          whether blue comes first
// INTERLEAVED  1 for NHWC, 0 for NCHW
// ELEMENT      0: float32, 1: float16, 2: uint8, 3: int8

#include "preprocess/frame_read.cl"

// `element` is what lies in memory, and `lane` what a store takes: half is only a storage type.
#if ELEMENT == 0
typedef float element, lane;
typedef real elements;
#elif ELEMENT == 1
typedef half element;
typedef float lane;
typedef real elements;
#else
typedef uchar element, lane;
typedef WIDE(uchar) elements;
#endif

#if ELEMENT == 1
#define store_one(value, pointer) vstore_half(value, 0, pointer)

// PoCL's wide vstore_half needs the alignment of the whole vector, so it gets a private one.
INLINE void store_all(real value, global half *pointer)
{
    WIDE(ushort) bits;
    WIDE(vstore_half)(value, 0, (half *)&bits);
    store_lanes(bits, (global ushort *)pointer);
}
#else
#define store_one(value, pointer) (*(pointer) = (value))
#define store_all store_lanes
#endif

typedef struct { elements c0, c1, c2; } pixels;

// In output channel order. `pad` is a final value.
typedef struct { float gain[3], bias[3], pad[3]; } encoding;

typedef struct { int left, top, width, height; } rectangle;

typedef struct {
    global element *data;
    int width, height;
    rectangle content;  // The rest is padding.
    int transposed;     // Whether the frame's rows become the tensor's columns.
    encoding encode;
} canvas;

INLINE elements to_elements(real value)
{
#if ELEMENT < 2
    return value;
#else
    const float low = ELEMENT == 2 ? 0.0f : -128.0f;
    return WIDE(convert_uchar)(nearest_integer(limit(value, low, low + 255.0f)) & 255);
#endif
}

// From filtered samples to the values that the model gets.
INLINE pixels finish(const frame *f, const canvas *c, colour value)
{
#if !YUV && SAMPLE_BYTES > 1
    value = (colour){value.r * f->decode.luma, value.g * f->decode.luma, value.b * f->decode.luma};
#endif
#if !FLOATING
    // A cubic filter overshoots, and the libraries that train models saturate.
    value = (colour){limit(value.r, 0.0f, 255.0f), limit(value.g, 0.0f, 255.0f),
                     limit(value.b, 0.0f, 255.0f)};
#endif
#if CHANNELS == 1 && COMPONENTS == 3
    value.r = value.r * 0.299f + value.g * 0.587f + value.b * 0.114f;
#endif
    const encoding *e = &c->encode;
    return (pixels){to_elements((BGR ? value.b : value.r) * e->gain[0] + e->bias[0]),
                    to_elements(value.g * e->gain[1] + e->bias[1]),
                    to_elements((BGR ? value.r : value.b) * e->gain[2] + e->bias[2])};
}

INLINE pixels padding(const canvas *c)
{
    const float *pad = c->encode.pad;
    return (pixels){to_elements((real)pad[0]), to_elements((real)pad[1]),
                    to_elements((real)pad[2])};
}

// Writes the first `count` lanes: one at pixel number `at`, and the next every `stride` pixels.
INLINE void write_pixels(const canvas *c, long at, int stride, int count, pixels p)
{
    const long channel = INTERLEAVED ? 1 : (long)c->width * c->height;
    const int step = INTERLEAVED ? CHANNELS : 1;
    global element *out = c->data + at * step;

    if (LANES == 1 || (count == LANES && stride == 1)) {
#if LANES == 16 && INTERLEAVED && CHANNELS == 3
#define PIXEL(n) p.c0.s##n, p.c1.s##n, p.c2.s##n
        store_all(((elements)(PIXEL(0), PIXEL(1), PIXEL(2), PIXEL(3), PIXEL(4), p.c0.s5)), out);
        store_all(((elements)(p.c1.s5, p.c2.s5, PIXEL(6), PIXEL(7), PIXEL(8), PIXEL(9), p.c0.sa,
                              p.c1.sa)), out + 16);
        store_all(((elements)(p.c2.sa, PIXEL(b), PIXEL(c), PIXEL(d), PIXEL(e), PIXEL(f))),
                  out + 32);
#undef PIXEL
#else
        store_all(p.c0, out);
        if (CHANNELS == 3) {
            store_all(p.c1, out + channel);
            store_all(p.c2, out + 2 * channel);
        }
#endif
        return;
    }

    lane lanes[3][LANES];
    store_lanes(p.c0, lanes[0]);
    store_lanes(p.c1, lanes[1]);
    store_lanes(p.c2, lanes[2]);
    for (int i = 0; i < count; i++, out += stride * step)
        for (int k = 0; k < CHANNELS; k++)
            store_one(lanes[k][i], out + k * channel);
}

// Results are numbered along the frame's own axes: u along its rows, and v down its columns.
INLINE int count_u(const canvas *c) { return c->transposed ? c->content.height : c->content.width; }
INLINE int count_v(const canvas *c) { return c->transposed ? c->content.width : c->content.height; }

// Writes the results from (u, v) on, as far as the content goes.
INLINE void write_results(const canvas *c, int u, int v, pixels p)
{
    const int x = c->content.left + (c->transposed ? v : u);
    const int y = c->content.top + (c->transposed ? u : v);
    const int count = LESSER(count_u(c) - u, LANES);
    write_pixels(c, (long)y * c->width + x, c->transposed ? c->width : 1, count, p);
}

#if LANES == 1

// Finds the result that pixel (x, y) shows, or pads the pixel and returns false.
INLINE bool find_result(const canvas *c, int x, int y, int *u, int *v)
{
    if (x >= c->width || y >= c->height)
        return false;
    *u = c->transposed ? y - c->content.top : x - c->content.left;
    *v = c->transposed ? x - c->content.left : y - c->content.top;
    if (*u >= 0 && *u < count_u(c) && *v >= 0 && *v < count_v(c))
        return true;
    write_pixels(c, (long)y * c->width + x, 1, 1, padding(c));
    return false;
}

#else

// This work item's share of `total` rows starts at band(total, 0) and ends at band(total, 1).
INLINE int band(int total, int end)
{
    return (long)total * (get_global_id(0) + end) / get_global_size(0);
}

// Pads this work item's share of the tensor's rows.
INLINE void write_padding(const canvas *c)
{
    const pixels pad = padding(c);
    const rectangle r = c->content;
    for (int y = band(c->height, 0), last = band(c->height, 1); y < last; y++) {
        const bool shows = y >= r.top && y < r.top + r.height;
        for (int side = 0; side < 1 + shows; side++) {
            const int start = side ? r.left + r.width : 0;
            const int stop = shows && !side ? r.left : c->width;
            const int count = LESSER(stop - start, LANES);
            for (int x = start; x < stop; x += LANES)  // The last vector overlaps the one before.
                write_pixels(c, (long)y * c->width + LESSER(x, stop - count), 1, count, pad);
        }
    }
}

#endif
