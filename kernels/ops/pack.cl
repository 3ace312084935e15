// Packs a constant matrix into panels of columns. It runs once, before the matrix is first used.
//
// The target is a sequence of rows, each with `panel` columns. `lengths` counts them: through the
// channels, three axes of taps, the panels, and three axes of groups. `strides` are the source's
// along those axes. Only the first `channels` and `columns` exist, and the rest become zeros. The
// columns from `last` on come from `shift` places earlier, so that a last vector can overlap.
//
// CPU      whether a work item has a `band` of rows, and not just one
// BYTES    the size of the source's elements
// TO_HALF  whether they are floats that become halves

#define LANES 1

#include "common/lanes.cl"
#include "ops/winograd.cl"

#if BYTES == 1
typedef uchar bits;
#elif BYTES == 2
typedef ushort bits;
#elif BYTES == 4
typedef uint bits;
#else
typedef ulong bits;
#endif

#if CPU  // As in outputs.cl.
#define KERNEL kernel __attribute__((vec_type_hint(float16), reqd_work_group_size(1, 1, 1)))
#define ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")
#else
#define KERNEL kernel
#define ROLLED
#endif

#define PACKING                                                                               \
    global const uchar *source, int first, int8 strides, int8 lengths, int items, int band,   \
    int channels, int columns, int column_step, int panel, int last, int shift, global uchar *target

// Where a row of the target starts in the source, with its channel and its first column.
typedef struct { int offset, channel, column; } source_row;

INLINE source_row find_row(uint row, int8 lengths, int8 strides, int panel)
{
    int8 at;
#define ALONG(axis) at.axis = row % lengths.axis, row /= lengths.axis;
    ALONG(s0) ALONG(s1) ALONG(s2) ALONG(s3) ALONG(s4) ALONG(s5) ALONG(s6) ALONG(s7)
    const int4 sum = at.lo * strides.lo + at.hi * strides.hi;
    return (source_row){sum.x + sum.y + sum.z + sum.w, at.s0, at.s4 * panel};
}

#define FOR_EACH_ROW(row) \
    for (int row = work_id(0) * band, stop = LESSER(row + band, items); row < stop; row++)

// The source's column for column `j` of a row, whether that exists, and where its value is.
#define COLUMN(from, j) (from.column + (j) < last ? from.column + (j) : from.column + (j) - shift)
#define PRESENT(from, j) (from.channel < channels && COLUMN(from, j) < columns)
#define PLACE(from, j) (first + from.offset + COLUMN(from, j) * column_step)

KERNEL void pack(PACKING)
{
    FOR_EACH_ROW(row) {
        const source_row from = find_row(row, lengths, strides, panel);
        ROLLED for (int j = 0; j < panel; j++) {
            const bits value = PRESENT(from, j) ? ((global const bits *)source)[PLACE(from, j)] : 0;
#if TO_HALF
            vstore_half(as_float(value), row * panel + j, (global half *)target);
#else
            ((global bits *)target)[row * panel + j] = value;
#endif
        }
    }
}

#if CPU

// Evaluates the polynomial whose coefficients are the three taps, and scales each point's value.
INLINE void transform_taps(float a, float b, float c, float points[6])
{
    const float even_a = a + A * A * c, even_b = a + B * B * c, gap = 2 * (A * A - B * B);
    points[0] = a * (1 / (A * A * B * B));
    points[1] = (even_a + A * b) * (1 / (A * A * gap));
    points[2] = (even_a - A * b) * (1 / (A * A * gap));
    points[3] = (even_b + B * b) * (-1 / (B * B * gap));
    points[4] = (even_b - B * b) * (-1 / (B * B * gap));
    points[5] = c;
}

// For winograd_cpu.cl. `lengths` has no taps, and each panel gets 45 sets of rows, in float32:
// the 36 points, and then the taps as they are.
KERNEL void transform(PACKING)
{
    FOR_EACH_ROW(row) {
        const source_row from = find_row(row, lengths, strides, panel);
        global float *to =
            (global float *)target + (45 * (row - from.channel) + from.channel) * panel;
        ROLLED for (int j = 0; j < panel; j++) {
            float taps[3], lines[3][6], points[6];
            for (int y = 0; y < 3; y++) {
                for (int x = 0; x < 3; x++) {
                    const long at = PLACE(from, j) + x * strides.s1 + y * strides.s2;
                    taps[x] = PRESENT(from, j) ? read_kind(source + at * BYTES, BYTES == 2) : 0;
                    to[(36 + 3 * y + x) * channels * panel + j] = taps[x];
                }
                transform_taps(taps[0], taps[1], taps[2], lines[y]);
            }
            for (int x = 0; x < 6; x++) {
                transform_taps(lines[0][x], lines[1][x], lines[2][x], points);
                for (int y = 0; y < 6; y++)
                    to[(6 * y + x) * channels * panel + j] = points[y];
            }
        }
    }
}

#endif
