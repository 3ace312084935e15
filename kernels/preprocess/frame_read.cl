// Reading the pixels of a frame as RGB.
//
// A frame is one to three sources. A source is a grid of units, and a unit holds one or more of
// a pixel's components. Sources may be views of the same memory: YUY2 has one for luma, with
// units of 2 bytes, and one for chroma, with units of 4.
//
// COMPONENTS      1 for grey, or 3
// YUV             whether the components are Y, U and V; otherwise red, green and blue
// SOURCES         1: all components in one; 2: the first apart from the rest; 3: one each
// STEP0, STEP1    bytes from unit to unit, in the first source and in the others
// AT0, AT1, AT2   the byte of each component in its unit
// SUB_X, SUB_Y    1 where the other sources have half as many columns or rows as the first
// SITED           whether chroma is interpolated. SITE_X and SITE_Y then say how far a sample lies
//                 from the first of its pixels, in halves of a pixel
// SAMPLE_BYTES    1, 2 or 4
// FLOATING        whether the samples are half or float, which are never clamped
// SAMPLE_MASK     the bits of an integer sample that count
// IMAGE           0 if the sources are buffers. For images: 1 if they are read as floats, or 2 as
//                 integers; then TEXEL0 and TEXEL1 are the channels of a texel, in the first
//                 source and in the others, and SWAPPED says that their order is CL_BGRA

#include "common/gather.cl"
#include "common/halves.cl"
#include "common/parameters.cl"
#include "common/runs.cl"

#ifndef SITED
#define SITED 0
#endif

typedef struct { real r, g, b; } colour;

// Each YUV pixel is converted and clamped before it is filtered, so that the result is that of
// resizing the RGB picture.
typedef struct {
    float luma;  // Without YUV, the only one that is used: from a sample to 0..255.
    float red_v, red_0, green_u, green_v, green_0, blue_u, blue_0;
} decoding;

#if IMAGE

// An image is addressed like the memory that it holds, with rows in place of bytes. It cannot be
// a member of a structure, so the images travel beside the frame.
typedef struct {
    int top[3], down[3];
    int width, height;
    decoding decode;
} frame;

#define SOURCE(name) read_only image2d_t name##_data, long name##_offset, long name##_pitch
#define FRAME(width, decode)                                \
    {{source0_offset, source1_offset, source2_offset},      \
     {source0_pitch, source1_pitch, source2_pitch}, width, frame_height, decode}
#define TAKE_FRAME                                                      \
    read_only image2d_t source0_data, read_only image2d_t source1_data, \
        read_only image2d_t source2_data, const frame *f
#define GIVE_FRAME(f) source0_data, source1_data, source2_data, f
// For every function that takes an image. In one that is not inlined, rusticl 25.0 on llvmpipe
// reads the kernel's first image, whichever was passed.
#define FRAME_INLINE ALWAYS_INLINE

#else

typedef struct {
    global const uchar *data[3];
    long pitch[3];  // Negative for rows that are stored from the bottom up.
    int width, height;
    decoding decode;
} frame;

#define SOURCE(name) INPUT(name), long name##_pitch
#define FRAME(width, decode)                                                                 \
    {{FIRST(const uchar, source0), FIRST(const uchar, source1), FIRST(const uchar, source2)}, \
     {source0_pitch, source1_pitch, source2_pitch}, width, frame_height, decode}
#define TAKE_FRAME const frame *f
#define GIVE_FRAME(f) f
#define FRAME_INLINE INLINE

INLINE global const uchar *row_of(const frame *f, int source, int y)
{
    return f->data[source] + (source ? y >> SUB_Y : y) * f->pitch[source];
}

#endif

#define FRAME_PARAMETERS SOURCE(source0), SOURCE(source1), SOURCE(source2), int frame_height

#if IMAGE

constant sampler_t exactly = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;

FRAME_INLINE float read_sample(read_only image2d_t image, const frame *f, int source, int at,
                               int x, int y)
{
    const uint texel = source ? TEXEL1 : TEXEL0;
    const uint sample =
        (source ? (x >> SUB_X) * STEP1 : x * STEP0) / SAMPLE_BYTES + at / SAMPLE_BYTES;
    const int2 where = {sample / texel,
                        f->top[source] + (source ? y >> SUB_Y : y) * f->down[source]};
#if IMAGE == 2
    float4 all = convert_float4(read_imageui(image, exactly, where));
#else
    float4 all = read_imagef(image, exactly, where);
    all = FLOATING ? all : rint(all * (SAMPLE_BYTES == 1 ? 255.0f : 65535.0f));
#endif
    all = SWAPPED ? all.zyxw : all;
    const float channels[4] = {all.x, all.y, all.z, all.w}, value = channels[sample % texel];
    return SAMPLE_BYTES == 2 && !FLOATING ? (int)value & SAMPLE_MASK : value;
}

#elif LANES == 1

#if SAMPLE_BYTES == 1
typedef uchar sample;
#elif SAMPLE_BYTES == 2
typedef ushort sample;
#else
typedef float sample;
#endif

typedef global const uchar *unit;

INLINE unit read_unit(const frame *f, int source, int x, int y, int2 first, int windows)
{
    return row_of(f, source, y) + (source ? (x >> SUB_X) * STEP1 : x * STEP0);
}

INLINE float component(unit bytes, int at)
{
#if SAMPLE_BYTES == 2 && FLOATING
    return vload_half(0, (global const half *)(bytes + at));
#elif SAMPLE_BYTES == 2
    return *(global const sample *)(bytes + at) & SAMPLE_MASK;
#else
    return *(global const sample *)(bytes + at);
#endif
}

#else

typedef uint16 unit;

// The bytes of a source's row that the columns from `first` to `last` need.
INLINE int bytes_of(int source, int first, int last)
{
    const int step = source ? STEP1 : STEP0, sub = source ? SUB_X : 0;
    return ((last >> sub) - (first >> sub)) * step + LESSER(step, 4);
}

INLINE bool fits_windows(const frame *f, int first, int last, int windows)
{
    return GREATER(bytes_of(0, first, last), bytes_of(1, first, last)) <= WINDOW * windows
           && LESSER(bytes_of(0, 0, f->width - 1), bytes_of(1, 0, f->width - 1))
                  >= WINDOW * windows;
}

INLINE unit read_unit(const frame *f, int source, int16 x, int y, int2 first, int windows)
{
    const int step = source ? STEP1 : STEP0, sub = source ? SUB_X : 0;
    const int size = bytes_of(source, 0, f->width - 1);
    return gather(row_of(f, source, y), size, step, x >> sub,
                  (int2)(first.lo >> sub, first.hi >> sub), windows);
}

INLINE float16 component(unit words, int at)
{
#if SAMPLE_BYTES == 4
    return as_float16(words);
#elif FLOATING
    return from_half(convert_ushort16(words >> 8 * at & SAMPLE_MASK));
#else
    return convert_float16(as_int16(words >> 8 * at & SAMPLE_MASK));
#endif
}

#endif

// A sample of grey or RGB. Only one of 16 bits can be brighter than the format's white.
INLINE real up_to_white(const frame *f, real value)
{
    return SAMPLE_BYTES == 2 && !FLOATING ? LESSER(value, 255.0f / f->decode.luma) : value;
}

// A pixel from its components. Only YUV is brought to 0..255 here: for the rest that is one
// factor, which finish() applies once.
INLINE colour decoded(const frame *f, real c0, real c1, real c2)
{
#if COMPONENTS == 1
    const real grey = up_to_white(f, c0);
    return (colour){grey, grey, grey};
#elif YUV
    const decoding d = f->decode;
    return (colour){
        limit(c0 * d.luma + (c2 * d.red_v + d.red_0), 0.0f, 255.0f),
        limit(c0 * d.luma + (c1 * d.green_u + (c2 * d.green_v + d.green_0)), 0.0f, 255.0f),
        limit(c0 * d.luma + (c1 * d.blue_u + d.blue_0), 0.0f, 255.0f),
    };
#else
    return (colour){up_to_white(f, c0), up_to_white(f, c1), up_to_white(f, c2)};
#endif
}

#if IMAGE

INLINE bool has_aligned_pixels(const frame *f) { return true; }

#elif LANES == 1

// Packed RGB is loaded from its first source alone. Samples of more than a byte lie in their order.
#define PACKED_RGB (COMPONENTS == 3 && !YUV && STEP0 > SAMPLE_BYTES)

// The bytes of a source that `count` pixels take. Runs start at a pixel that starts a unit.
INLINE int run_bytes(int source, int count)
{
    return source ? GREATER(count >> SUB_X, 1) * STEP1 : count * STEP0;
}

// Whether read_from_run() can take the `count` pixels from column x on, in any row.
INLINE bool starts_run(const frame *f, int x, int count)
{
    bool aligned = !SITED && x % (1 << SUB_X) == 0;
#pragma unroll
    for (int source = 0; source < (PACKED_RGB ? 1 : SOURCES); source++)
        aligned &= is_aligned(read_unit(f, source, x, 0, (int2)0, 0), f->pitch[source],
                              run_bytes(source, count));
    return aligned;
}

// Whether it can take any single pixel. The host sees to it that samples are aligned.
INLINE bool has_aligned_pixels(const frame *f)
{
    return ACCESS_BYTES(STEP1) == SAMPLE_BYTES || starts_run(f, 0, 1);
}

INLINE float component_from_run(const frame *f, int index, int at, int x, int y, int count,
                                int place)
{
    const int source = PACKED_RGB ? 0 : LESSER(index, SOURCES - 1);
    at = PACKED_RGB && SAMPLE_BYTES > 1 ? index * SAMPLE_BYTES : at;
    at += source ? (place >> SUB_X) * STEP1 : place * STEP0;
    const uint bits = load_from_run(read_unit(f, source, x, y, (int2)0, 0),
                                    run_bytes(source, count), at, SAMPLE_BYTES);
#if SAMPLE_BYTES == 4
    return as_float(bits);
#elif FLOATING
    return from_half(bits);
#else
    return bits & SAMPLE_MASK;
#endif
}

// The pixel at `place` in the run of `count` from (x, y) on.
INLINE colour read_from_run(const frame *f, int x, int y, int count, int place)
{
    return decoded(f, component_from_run(f, 0, AT0, x, y, count, place),
                   component_from_run(f, 1, AT1, x, y, count, place),
                   component_from_run(f, 2, AT2, x, y, count, place));
}

#endif

#if SITED

typedef struct { real u, v; } chroma;

// The samples that belong to the pixels at columns x of row y.
FRAME_INLINE chroma read_chroma(TAKE_FRAME, integer x, int y)
{
#if IMAGE
    return (chroma){read_sample(source1_data, f, 1, AT1, x, y),
                    read_sample(source2_data, f, SOURCES - 1, AT2, x, y)};
#else
    const unit unit1 = read_unit(f, 1, x, y, (int2)0, 0);
    const unit unit2 = SOURCES > 2 ? read_unit(f, 2, x, y, (int2)0, 0) : unit1;
    return (chroma){component(unit1, AT1), component(unit2, AT2)};
#endif
}

FRAME_INLINE colour with_interpolated_chroma(TAKE_FRAME, real luma, integer x, int y)
{
    // These count quarters of the distance between two samples.
    const integer across = 2 * x - SITE_X;
    const int down = 2 * y - SITE_Y;
    const integer left = GREATER(across >> 2, 0) * 2;
    const integer right = LESSER((across >> 2) * 2 + 2, f->width - 1);
    const real share = to_real(across & 3) * 0.25f;
    real u = 0.0f, v = 0.0f;
#pragma unroll
    for (int k = 0; k <= SUB_Y; k++) {
        const int row = SUB_Y ? clamp((down >> 2) * 2 + 2 * k, 0, f->height - 1) : y;
        const float weight = !SUB_Y ? 1.0f : 0.25f * (k ? down & 3 : 4 - (down & 3));
        const chroma a = read_chroma(GIVE_FRAME(f), left, row);
        const chroma b = read_chroma(GIVE_FRAME(f), right, row);
        u += weight * (a.u + share * (b.u - a.u));
        v += weight * (a.v + share * (b.v - a.v));
    }
    return decoded(f, luma, u, v);
}

#endif

// The pixels at columns x of row y. `first` and `windows` are as for gather().
FRAME_INLINE colour read_pixels(TAKE_FRAME, integer x, int y, int2 first, int windows)
{
#if SITED && IMAGE
    return with_interpolated_chroma(GIVE_FRAME(f), read_sample(source0_data, f, 0, AT0, x, y), x, y);
#elif SITED
    const real luma = component(read_unit(f, 0, x, y, first, windows), AT0);
    return with_interpolated_chroma(GIVE_FRAME(f), luma, x, y);
#elif IMAGE
    const real c0 = read_sample(source0_data, f, 0, AT0, x, y);
    if (COMPONENTS == 1)
        return decoded(f, c0, c0, c0);
    return decoded(f, c0, read_sample(source1_data, f, SOURCES > 1, AT1, x, y),
                   read_sample(source2_data, f, SOURCES - 1, AT2, x, y));
#else
#if LANES == 1
    if (has_aligned_pixels(f))  // Then one load has all the components that share a plane.
        return read_from_run(f, x, y, 1, 0);
#endif
    const unit unit0 = read_unit(f, 0, x, y, first, windows);
    const unit unit1 = SOURCES > 1 ? read_unit(f, 1, x, y, first, windows) : unit0;
    const unit unit2 = SOURCES > 2 ? read_unit(f, 2, x, y, first, windows) : unit1;
    return decoded(f, component(unit0, AT0), component(unit1, AT1), component(unit2, AT2));
#endif
}

#define BLACK ((colour){(real)0.0f, (real)0.0f, (real)0.0f})

INLINE colour add_weighted(colour sum, colour value, real weight)
{
    return (colour){value.r * weight + sum.r, value.g * weight + sum.g, value.b * weight + sum.b};
}
