// Writing the samples of a frame. Components that share a plane are numbered in the order in
// which they lie in memory, except that luma is always the first.
//
// COMPONENTS    1 for grey, or 3
// YUV           whether the components are luma and chroma
// STEP0, STEP1  bytes from sample to sample, of the first component and of the others
// SUB_X, SUB_Y  1 where the others have half as many columns or rows as the first
// SAMPLE_BYTES  1, 2 or 4
// FLOATING      whether the samples are half or float
// RUN           on a GPU, the pixels of a row that a work item makes: one block's or several

#include "common/halves.cl"
#include "common/parameters.cl"
#include "common/runs.cl"

// The pixels of a block, which share their chroma.
#define ACROSS (1 << SUB_X)
#define DOWN (1 << SUB_Y)

#ifndef RUN
#define RUN ACROSS
#endif
#define RUN_BLOCKS (RUN / ACROSS)

#define HAS_ALPHA (COMPONENTS == 3 && !YUV && STEP0 == 4 * SAMPLE_BYTES)

// A sample is stored as its bits, whatever they mean.
#if SAMPLE_BYTES == 1
typedef uchar sample;
typedef uchar16 samples;
#define to_samples convert_uchar16
#define OPAQUE 0xff
#elif SAMPLE_BYTES == 2
typedef ushort sample;
typedef ushort16 samples;
#define to_samples convert_ushort16
#define OPAQUE (FLOATING ? 0x3c00 : 0xffff)
#else
typedef uint sample;
typedef uint16 samples;
#define to_samples
#define OPAQUE 0x3f800000
#endif

typedef struct {
    global uchar *data[3];
    long pitch[3];                 // Negative for rows that are stored from the bottom up.
    int left, top, right, bottom;  // The pixels to write.
} frame;

// The bits of LANES neighbouring blocks' samples. The first component has one for each pixel: a
// row of those is ACROSS vectors, one after the other.
typedef struct { WIDE(uint) first[DOWN][ACROSS], second, third; } blocks;

#define COMPONENT(name) OUTPUT(name), long name##_pitch
#define FRAME_PARAMETERS COMPONENT(c0), COMPONENT(c1), COMPONENT(c2)
#define FRAME(left, top, right, bottom)                                                      \
    {{FIRST(uchar, c0), FIRST(uchar, c1), FIRST(uchar, c2)}, {c0_pitch, c1_pitch, c2_pitch}, \
     left, top, right, bottom}

// Where a component of pixel (x, y) lies.
INLINE global uchar *sample_at(const frame *f, int component, int x, int y)
{
    return component ? f->data[component] + (y >> SUB_Y) * f->pitch[component]
                           + (x >> SUB_X) * STEP1
                     : f->data[0] + y * f->pitch[0] + x * STEP0;
}

INLINE bool is_wanted(const frame *f, int x, int y)
{
    return x >= f->left && x < f->right && y >= f->top && y < f->bottom;
}

// All that one block has besides its first component.
INLINE void write_others(const frame *f, int x, int y, uint second, uint third)
{
    if (COMPONENTS == 1)
        return;
    *(global sample *)sample_at(f, 1, x, y) = second;
    *(global sample *)sample_at(f, 2, x, y) = third;
    if (HAS_ALPHA)
        ((global sample *)sample_at(f, 2, x, y))[1] = OPAQUE;
}

#if LANES == 1

// The samples of a block that lie together, in the plane that has its second component.
#define SHARED (STEP1 / SAMPLE_BYTES)

// Where those samples start. In YUY2 a luma sample is first, and in UYVY a chroma sample.
INLINE global uchar *shared_at(const frame *f, int x, int y)
{
    global uchar *first = sample_at(f, 0, x, y), *second = sample_at(f, 1, x, y);
    return STEP0 == SAMPLE_BYTES ? second : !YUV || f->data[0] < f->data[1] ? first : second;
}

INLINE void interleave(const frame *f, const blocks *bits, uint samples[SHARED])
{
#if STEP0 == SAMPLE_BYTES
    const uint order[] = {bits->second, bits->third};
#elif YUV
    const uint a = bits->first[0][0], b = bits->second, c = bits->first[0][1], d = bits->third;
    const bool swap = f->data[0] > f->data[1];
    const uint order[] = {swap ? b : a, swap ? a : b, swap ? d : c, swap ? c : d};
#else
    const uint order[] = {bits->first[0][0], bits->second, bits->third, OPAQUE};
#endif
#pragma unroll
    for (int i = 0; i < SHARED; i++)
        samples[i] = order[i];
}

// Whether write_run() can start at every multiple of RUN pixels.
INLINE bool has_aligned_runs(const frame *f)
{
    const int size = RUN_BLOCKS * STEP1;
    return (STEP0 > SAMPLE_BYTES || is_aligned(f->data[0], f->pitch[0], RUN * STEP0))
           && (COMPONENTS == 1 || is_aligned(shared_at(f, 0, 0), f->pitch[1], size))
           && (COMPONENTS == 1 || SHARED > 1 || is_aligned(f->data[2], f->pitch[2], size));
}

// The run of blocks from pixel (x, y) on, all of whose pixels are wanted.
INLINE void write_run(const frame *f, int x, int y, const blocks bits[RUN_BLOCKS])
{
    uint samples[RUN * SHARED];
#if STEP0 == SAMPLE_BYTES
#pragma unroll
    for (int dy = 0; dy < DOWN; dy++) {
#pragma unroll
        for (int i = 0; i < RUN; i++)
            samples[i] = bits[i / ACROSS].first[dy][i % ACROSS];
        store_run(sample_at(f, 0, x, y + dy), samples, RUN, SAMPLE_BYTES);
    }
#endif
#if COMPONENTS == 3
#pragma unroll
    for (int i = 0; i < RUN_BLOCKS; i++)
        interleave(f, bits + i, samples + i * SHARED);
    store_run(shared_at(f, x, y), samples, RUN_BLOCKS * SHARED, SAMPLE_BYTES);
#endif
#if COMPONENTS == 3 && SHARED == 1
#pragma unroll
    for (int i = 0; i < RUN_BLOCKS; i++)
        samples[i] = bits[i].third;
    store_run(sample_at(f, 2, x, y), samples, RUN_BLOCKS, SAMPLE_BYTES);
#endif
}

// The block whose first pixel is (x, y).
INLINE void write_blocks(const frame *f, int x, int y, const blocks *bits)
{
    if (RUN_BLOCKS == 1 && STEP0 > SAMPLE_BYTES && has_aligned_runs(f) && is_wanted(f, x, y)
        && is_wanted(f, x + SUB_X, y)) {  // Then all of a packed block's samples are one run.
        write_run(f, x, y, bits);
        return;
    }
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; i++)
        if (is_wanted(f, x + i % ACROSS, y + i / ACROSS))
            *(global sample *)sample_at(f, 0, x + i % ACROSS, y + i / ACROSS) =
                bits->first[i / ACROSS][i % ACROSS];
    write_others(f, x, y, bits->second, bits->third);
}

#else

// With vstore16, PoCL may store each lane by itself. These are stored whole, at any address.
typedef struct __attribute__((packed)) { samples value; } loose_samples;
typedef struct __attribute__((packed)) { ushort16 value; } loose_ushort16;
typedef struct __attribute__((packed)) { uint16 value; } loose_uint16;
typedef struct __attribute__((packed)) { uint8 low; uint4 high; } loose_uint12;

INLINE void store_samples(uint16 bits, int index, global uchar *at)
{
    ((global loose_samples *)at)[index].value = to_samples(bits);
}

INLINE void store_words(uint16 words, int index, global uchar *at)
{
    ((global loose_uint16 *)at)[index].value = words;
}

// Writes all the samples of 16 blocks that share a plane with another. `first` has the first
// component of their pixels, 16 at a time.
INLINE void write_interleaved(const frame *f, int x, int y, const uint16 *first, uint16 b, uint16 c)
{
    const uint16 a = first[0];
    global uchar *at = sample_at(f, YUV, x, y);
#if YUV && STEP0 > SAMPLE_BYTES
    const uint16 luma = (uint16)(a.even, first[1].even) | (uint16)(a.odd, first[1].odd) << 16;
    const uint16 chroma = b | c << 16;
    if (f->data[0] < f->data[1])
        store_words(luma | chroma << 8, 0, at - 1);
    else
        store_words(chroma | luma << 8, 0, at);
#elif YUV && SAMPLE_BYTES == 1
    ((global loose_ushort16 *)at)->value = convert_ushort16(b | c << 8);
#elif YUV
    store_words(b | c << 16, 0, at);
#elif STEP0 == 4
    store_words(a | b << 8 | c << 16 | 0xff000000u, 0, at);
#elif STEP0 == 3  // Each word has the end of one pixel and the start of the next.
    const uint16 pixels = a | b << 8 | c << 16;
    const uint16 shift = {0, 8, 16, 0, 8, 16, 0, 8, 16, 0, 8, 16, 0, 0, 0, 0};
    const uint16 words = pixels.s01245689acde0000 >> shift | pixels.s1235679abdef0000 << 24 - shift;
    ((global loose_uint12 *)at)->low = words.lo;
    ((global loose_uint12 *)at)->high = words.s89ab;
#elif HAS_ALPHA
#define PIXEL(n) a.s##n, b.s##n, c.s##n, OPAQUE
    store_samples((uint16)(PIXEL(0), PIXEL(1), PIXEL(2), PIXEL(3)), 0, at);
    store_samples((uint16)(PIXEL(4), PIXEL(5), PIXEL(6), PIXEL(7)), 1, at);
    store_samples((uint16)(PIXEL(8), PIXEL(9), PIXEL(a), PIXEL(b)), 2, at);
    store_samples((uint16)(PIXEL(c), PIXEL(d), PIXEL(e), PIXEL(f)), 3, at);
#undef PIXEL
#else
#define PIXEL(n) a.s##n, b.s##n, c.s##n
    store_samples((uint16)(PIXEL(0), PIXEL(1), PIXEL(2), PIXEL(3), PIXEL(4), a.s5), 0, at);
    store_samples((uint16)(b.s5, c.s5, PIXEL(6), PIXEL(7), PIXEL(8), PIXEL(9), a.sa, b.sa), 1, at);
    store_samples((uint16)(c.sa, PIXEL(b), PIXEL(c), PIXEL(d), PIXEL(e), PIXEL(f)), 2, at);
#undef PIXEL
#endif
}

// Blocks that reach over an edge, a sample at a time.
INLINE void write_singly(const frame *f, int x, int y, const blocks *bits)
{
    uint first[DOWN][16 * ACROSS], second[16], third[16];
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; i++)
        vstore16(bits->first[i / ACROSS][i % ACROSS], i % ACROSS, first[i / ACROSS]);
    vstore16(bits->second, 0, second);
    vstore16(bits->third, 0, third);
    // `volatile` keeps the compiler from making pages of vector code of this rare loop.
    for (volatile int next = 0; next < LESSER(f->right - x, 16 * ACROSS); next++) {
        const int i = next;
        for (int dy = 0; dy < DOWN; dy++)
            if (is_wanted(f, x + i, y + dy))
                *(global sample *)sample_at(f, 0, x + i, y + dy) = first[dy][i];
        if (i % ACROSS == 0)
            write_others(f, x + i, y, second[i / ACROSS], third[i / ACROSS]);
    }
}

// The blocks from pixel (x, y) on.
INLINE void write_blocks(const frame *f, int x, int y, const blocks *bits)
{
    if (!(is_wanted(f, x, y) && is_wanted(f, x + 16 * ACROSS - 1, y + DOWN - 1))) {
        write_singly(f, x, y, bits);
        return;
    }
#if STEP0 == SAMPLE_BYTES
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; i++)
        store_samples(bits->first[i / ACROSS][i % ACROSS], i % ACROSS,
                      sample_at(f, 0, x, y + i / ACROSS));
#endif
#if STEP1 > SAMPLE_BYTES
    write_interleaved(f, x, y, bits->first[0], bits->second, bits->third);
#elif COMPONENTS == 3
    store_samples(bits->second, 0, sample_at(f, 1, x, y));
    store_samples(bits->third, 0, sample_at(f, 2, x, y));
#endif
}

#endif
