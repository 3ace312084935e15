// Convolution and matrix product on a CPU.
//
// A work item has a band of pixels, and a block of panels whose weights fit in its core's cache. It
// takes a tile of pixels through all those panels, and then the next tile. No loop over a panel
// tests for the padding.
//
// GATHER    how a tile finds its inputs: one of those below
// CAPACITY  at least as many as the taps, for POINTERS, or the rows of weights, for OFFSETS.
//           It is 0 if the taps are too many for a table of pointers
// LONG      whether a sum has more than MAX_TERMS * MAX_PARTS terms

#include "ops/convolve.cl"
#include "ops/tile_cpu.cl"

#define POINTWISE 0  // The window is one pixel, whose channels lie side by side.
#define STRIDED 1    // The same, with the channels any distance apart.
#define POINTERS 2   // Each tap of each pixel has a pointer: to its channels, or else to `zeros`.
#define OFFSETS 3    // For few channels. Each row of weights has an offset, for all the pixels.

#define EACH_TAP(tap)                                                          \
    for (int3 tap = 0; tap.z < reach.z; tap.z += dilation.z)                   \
    for (tap.y = 0; tap.y < reach.y; tap.y += dilation.y)                      \
    ROLLED for (tap.x = 0; tap.x < reach.x; tap.x += dilation.x)

#define TAP_OFFSET(tap) (tap.x * x_strides.s1 + tap.y * x_strides.s2 + tap.z * x_strides.s3)

// A long sum is made of parts with about this many terms, which round much less. The parts of a
// very long sum are added up in sets.
#define MAX_TERMS 128
#define MAX_PARTS 512

// Multiplies the next rows of weights with `sample`, which may depend on `p` and the row `k`.
#define ADD_ROWS(first, stop, sample)                                                  \
    for (long k = first; k < stop; k++, column += w_strides.s0)                        \
        ACCUMULATE(sum, sample, to_values(LOAD_AT(w, column + v * LANES, 1, LANES)))

#define SAMPLE(pointer) JOIN(read_, x_type)(pointer)

// Which of the pixels have this tap in the padding.
INLINE int8 outside(Pixels corner, int3 tap, int4 size)
{
    return as_uint8(corner.x + tap.x) >= size.x | as_uint8(corner.y + tap.y) >= size.y
           | as_uint8(corner.z + tap.z) >= size.z;
}

// Points each pixel of the tile at its channels for one tap.
#define FIND_SOURCES(sources, tap)                                                         \
    {                                                                                      \
        int absent[8];                                                                     \
        vstore8(outside(corner, tap, size) | ~real_pixel, 0, absent);                      \
        EACH_PIXEL(p) sources[p] =                                                         \
            absent[p] ? FIRST(const x_type, zeros) : input + (starts[p] + TAP_OFFSET(tap)); \
    }

KERNEL void convolve(CONVOLUTION, TENSOR(zeros), int block, int last)
{
    const int first = get_global_id(0) * band, first_panel = FIRST_PANEL, last_panel = LAST_PANEL;
    const int8 start = position(get_global_id(2) * pixels + first, shape), group = group_of(start);
    global const w_type *weights = FIRST(const w_type, w) + offset_at(w_strides, group);
    global const x_type *input = FIRST(const x_type, x) + offset_at(x_strides, group);
    const Place of_group = PLACE_OF(group);
    const int3 reach = (window.xyz - 1) * dilation.xyz + 1;
    const int taps = window.x * window.y * window.z;
#if GATHER == OFFSETS
    int offsets[CAPACITY], rows = 0;
    EACH_TAP(tap)
        ROLLED for (int c = 0; c < channels; c++)
            offsets[rows++] = TAP_OFFSET(tap) + c * x_strides.s0;
#endif

    Pixels at = pixels_from(start, shape);
    for (int left = LESSER(band, pixels - first); left > 0; left -= PIXELS) {
        // Beyond the last pixel, the tile reads the first one of the input.
        const int8 real_pixel = EIGHT < LESSER(left, PIXELS);
        Pixels corner = at;
#if GATHER >= POINTERS
        corner.x = at.x * stride.x - padding.x;
        corner.y = at.y * stride.y - padding.y;
        corner.z = at.z * stride.z - padding.z;
#endif
        int starts[8];
        vstore8(offsets_of(corner, x_strides) & real_pixel, 0, starts);
        Places places;
        find_places(&places, of_group, at, FUSED_ARGUMENTS);
        advance(&at, (int8)PIXELS, shape);

#if GATHER == POINTERS && CAPACITY
        global const x_type *sources[CAPACITY][PIXELS];
        int filled = 0;
        EACH_TAP(tap) {
            FIND_SOURCES(sources[filled], tap)
            filled++;
        }
#elif GATHER == OFFSETS
        // A tile that reaches into the padding makes a copy of its inputs.
        const bool interior = !any_of(
            (outside(corner, (int3)0, size) | outside(corner, reach - 1, size) | ~real_pixel)
            & EIGHT < PIXELS);
        VALUE patch[CAPACITY][PIXELS];
        int filled = 0;
        if (!interior) EACH_TAP(tap) {
            int absent[8];
            vstore8(outside(corner, tap, size) | ~real_pixel, 0, absent);
            ROLLED for (int c = 0; c < channels; c++, filled++)
                EACH_PIXEL(p) patch[filled][p] =
                    absent[p] ? 0 : SAMPLE(input + (starts[p] + offsets[filled]));
        }
#endif

        for (int panel = first_panel; panel < last_panel; panel++) {
            global const w_type *column = weights + panel * w_strides.s1;
            global const x_type *pixel[PIXELS];
            values sum[PIXELS][VECTORS], stored[2 + LONG][PIXELS][VECTORS];
#if GATHER == OFFSETS
            EACH_SUM(p, v) sum[p][v] = 0;
            EACH_PIXEL(p) pixel[p] = input + starts[p];
            if (interior)
                ADD_ROWS(0, rows, SAMPLE(pixel[p] + offsets[k]))
            else
                ADD_ROWS(0, rows, patch[k][p])
            EACH_SUM(p, v) stored[0][p][v] = sum[p][v];
#else
            int tap = 0, c = 0, part = 0;
#if LONG
            int parts = 0;
            EACH_SUM(p, v) stored[2][p][v] = 0;
#endif
            do {
                EACH_SUM(p, v) sum[p][v] = 0;
#if GATHER == POINTERS
                for (int terms = 0; terms < MAX_TERMS && tap < taps;) {
                    const int stop = LESSER(c + MAX_TERMS, channels);
#if CAPACITY
                    EACH_PIXEL(p) pixel[p] = sources[tap][p];
#else
                    const int line = tap / window.x;
                    const int3 step = (int3)(tap % window.x, line % window.y, line / window.y);
                    FIND_SOURCES(pixel, (step * dilation.xyz))
#endif
                    ADD_ROWS(c, stop, SAMPLE(pixel[p] + k))
                    terms += stop - c;
                    c = stop < channels ? stop : (tap++, 0);
                }
#else
                const int stop = LESSER(c + MAX_TERMS, channels);
                EACH_PIXEL(p) pixel[p] = input + starts[p];
                ADD_ROWS(c, stop, SAMPLE(pixel[p] + k * (GATHER == STRIDED ? x_strides.s0 : 1)))
                c = stop;
#endif
                EACH_SUM(p, v) stored[part][p][v] = sum[p][v];
                ROLLED for (int p = 0; p < PIXELS * part; p++)
                    EACH_VECTOR(v) stored[0][p][v] += stored[1][p][v];
                part = 1;
#if LONG
                if (++parts % MAX_PARTS == 0)
                    EACH_SUM(p, v) stored[2][p][v] += stored[0][p][v], stored[0][p][v] = 0;
#endif
            } while (GATHER == POINTERS ? tap < taps : c < channels);
#if LONG
            EACH_SUM(p, v) stored[0][p][v] += stored[2][p][v];
#endif
#endif
            // The last panel may reach beyond the outputs.
            ROLLED for (int p = 0; p < LESSER(left, PIXELS); p++) {
                const Place place = place_of_pixel(&places, p);
                EACH_VECTOR(v) {
                    const int i = panel * PANEL + v * LANES;
                    if (v == 0 || i < shape.s0)
                        FINISH_VECTOR(stored[0][p][v], i, place);
                }
            }
        }
    }
}
