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
// SAMPLE_BYTES    1, 2, or 4 for float
// SAMPLE_MASK     the bits of an integer sample that count

typedef struct { real r, g, b; } colour;

// Each YUV pixel is converted and clamped before it is filtered, so that the result is that of
// resizing the RGB picture.
typedef struct {
    float luma;  // Without YUV, the only one that is used: from a sample to 0..255.
    float red_v, red_0, green_u, green_v, green_0, blue_u, blue_0;
} decoding;

typedef struct {
    global const uchar *data[3];
    long pitch[3];  // Negative for rows that are stored from the bottom up.
    int width;
    decoding decode;
} frame;

#define SOURCE_PARAMETERS(n) global const uchar *data##n, long offset##n, long pitch##n
#define FRAME_PARAMETERS SOURCE_PARAMETERS(0), SOURCE_PARAMETERS(1), SOURCE_PARAMETERS(2)
#define FRAME(width, decode) \
    {{data0 + offset0, data1 + offset1, data2 + offset2}, {pitch0, pitch1, pitch2}, width, decode}


#if SAMPLE_BYTES == 1
typedef uchar sample;
#elif SAMPLE_BYTES == 2
typedef ushort sample;
#else
typedef float sample;
#endif

INLINE global const uchar *row_of(const frame *f, int source, int y)
{
    return f->data[source] + (source ? y >> SUB_Y : y) * f->pitch[source];
}

#if LANES == 1

typedef global const uchar *unit;

INLINE unit read_unit(const frame *f, int source, int x, int y, int first, int windows)
{
    return row_of(f, source, y) + (source ? (x >> SUB_X) * STEP1 : x * STEP0);
}

INLINE float component(unit bytes, int at)
{
    const sample value = *(global const sample *)(bytes + at);
#if SAMPLE_BYTES == 2
    return value & SAMPLE_MASK;
#else
    return value;
#endif
}

#else

typedef uint16 unit;

INLINE unit read_unit(const frame *f, int source, int16 x, int y, int first, int windows)
{
    const int step = source ? STEP1 : STEP0, sub = source ? SUB_X : 0;
    const int size = ((f->width - 1) >> sub) * step + LESSER(step, 4);
    return gather(row_of(f, source, y), size, step, x >> sub, first >> sub, windows);
}

INLINE float16 component(unit words, int at)
{
#if SAMPLE_BYTES == 4
    return as_float16(words);
#else
    return convert_float16(as_int16(words >> 8 * at & SAMPLE_MASK));
#endif
}

#endif

// The pixels at columns x of row y. `first` and `windows` are as for gather(). Only YUV is
// brought to 0..255 here: for the rest that is one factor, which finish() applies once.
INLINE colour read_pixels(const frame *f, integer x, int y, int first, int windows)
{
    const unit unit0 = read_unit(f, 0, x, y, first, windows);
    const real c0 = component(unit0, AT0);
#if COMPONENTS == 1
    return (colour){c0, c0, c0};
#else
    const unit unit1 = SOURCES > 1 ? read_unit(f, 1, x, y, first, windows) : unit0;
    const unit unit2 = SOURCES > 2 ? read_unit(f, 2, x, y, first, windows) : unit1;
    const real c1 = component(unit1, AT1), c2 = component(unit2, AT2);
#if YUV
    const decoding d = f->decode;
    return (colour){
        limit(c0 * d.luma + (c2 * d.red_v + d.red_0), 0.0f, 255.0f),
        limit(c0 * d.luma + (c1 * d.green_u + (c2 * d.green_v + d.green_0)), 0.0f, 255.0f),
        limit(c0 * d.luma + (c1 * d.blue_u + d.blue_0), 0.0f, 255.0f),
    };
#else
    return (colour){c0, c1, c2};
#endif
#endif
}

#define BLACK ((colour){(real)0.0f, (real)0.0f, (real)0.0f})

INLINE colour add_weighted(colour sum, colour value, real weight)
{
    return (colour){value.r * weight + sum.r, value.g * weight + sum.g, value.b * weight + sum.b};
}
