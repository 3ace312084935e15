// What the GPU's kernels for convolution and matrix product share.
//
// The output's axes are its channels; then x, y, z and the batch, which number the pixels; and then
// three for the groups, each of which has its own weights. The input has the same axes.
//
// The weights are a matrix with a row for each tap and input channel, the channel running fastest.
// Its columns come in whole panels. Axis 0 of `w` steps to the next row, axis 1 to the next panel.
// Each tap has `depth` rows, of which those beyond its `channels` are zeros.
//
// A long sum is made in parts, which the third axis of the grid numbers. Each has `span` rows, and
// its results lie `part_step` after those of the part before.
//
// PANEL       the columns of a panel
// AXES        the axes along which a tap can be in the padding: 0, 2 or 3
// RUN         the channels of the input that one load fetches: 8 halves, 4 other values, or else 1
// RAGGED      whether a pixel's last run may reach beyond its channels, into memory of any contents
// WEIGHT_RUN  the columns of the weights that one load fetches: 8 halves or 4 other values

#include "ops/outputs.cl"

#define PRODUCT                                                                             \
    TENSOR(x), TENSOR(w), int channels, int depth, int rows, int span, int part_step,       \
    int4 size, int4 window, int4 stride, int4 dilation, int4 padding, int pixels, int8 shape, \
    FUSED_PARAMETERS

#define OPEN_PART(first_row, stop)                                                   \
    const int first_row = get_global_id(2) * span, stop = LESSER(first_row + span, rows); \
    out_offset += get_global_id(2) * part_step * sizeof(VALUE)

typedef JOIN(VALUE, 4) quad;
typedef ALIGNED_TYPE(quad) aligned_quad;

// A run stays as it was loaded until it is used, since halves take half the registers.
typedef VALUE run_of_1;
typedef quad run_of_4;
typedef uint4 run_of_8;
typedef JOIN(run_of_, RUN) input_run;

#define READ_1(pointer) (VALUE)JOIN(read_, x_type)(pointer)
#define READ_4(pointer) (*(global const aligned_quad *)(pointer))
#define READ_8(pointer) (*(global const uint4 *)(pointer))
#define READ_INPUTS JOIN(READ_, RUN)

// Quad `q` of a run. That of a single value repeats it.
INLINE quad quad_of_1(run_of_1 run, int q) { return run; }
INLINE quad quad_of_4(run_of_4 run, int q) { return run; }

INLINE quad quad_of_8(run_of_8 run, int q)
{
    const uint2 bits = q ? run.hi : run.lo;
    return JOIN(convert_, JOIN(VALUE, 4))(vload_half4(0, (const half *)&bits));
}

// Value `k` of a run of inputs, of which only the first `valid` are channels.
INLINE VALUE input_of(input_run run, int k, int valid)
{
    const quad four = JOIN(quad_of_, RUN)(run, k / 4);
    const VALUE value = k % 4 == 0 ? four.s0 : k % 4 == 1 ? four.s1 : k % 4 == 2 ? four.s2 : four.s3;
    return !RAGGED || k < valid ? value : 0;
}

INLINE int8 pixel_at(uint number, int8 shape)
{
    return position(number, (int8)(shape.lo, shape.s4, 1, 1, 1));
}

INLINE int8 group_at(uint number, int8 shape)
{
    return position(number, (int8)(1, 1, 1, 1, 1, shape.s567));
}

// The offset in the input of the window of the output at `at`, and then its x, y and z.
INLINE int4 corner_of(int8 at, int8 strides, int4 stride, int4 padding)
{
    const int3 corner = at.s123 * stride.xyz - padding.xyz;
    return (int4)(offset_at(strides, (int8)(0, corner, at.hi)), corner);
}

// A row of the matrix as its digits: the channel, and how far the tap is from the window's corner
// along x, y and z. Each digit counts in steps of its `unit`, which saves multiplying in the loop.
INLINE int4 digits_of(uint row, int4 radix, int4 unit)
{
    if (AXES == 0)
        return (int4)(row, 0, 0, 0);
    const uint tap = row / radix.s0, line = tap / radix.s1, plane = AXES == 3 ? line / radix.s2 : 0;
    return ((int4)(row, tap, line, plane) - (int4)(tap, line, plane, 0) * radix) * unit;
}

// Moves on by a number of rows without a division.
INLINE int4 add_digits(int4 a, int4 b, int4 radix, int4 unit)
{
    const int4 end = radix * unit;
    a += b;
    if (AXES > 0 && a.s0 >= end.s0)
        a.s0 -= end.s0, a.s1 += unit.s1;
    if (AXES > 0 && a.s1 >= end.s1)
        a.s1 -= end.s1, a.s2 += unit.s2;
    if (AXES > 2 && a.s2 >= end.s2)
        a.s2 -= end.s2, a.s3 += unit.s3;
    return a;
}

// What to add to a corner to reach the input that a row multiplies.
INLINE int4 reach_of(int4 digits, int4 strides)
{
    const int4 parts = digits * strides;
    return (int4)(parts.s0 + parts.s1 + parts.s2 + parts.s3, digits.s123);
}

INLINE bool in_input(int4 place, int4 size)
{
    const uint3 at = as_uint3(place.s123);
    return (AXES < 1 | at.x < size.x) & (AXES < 2 | at.y < size.y) & (AXES < 3 | at.z < size.z);
}

// The offset of a run of `run` columns in the first row. Beyond the last run, it repeats that one.
INLINE int column_at(uint column, int run, int8 group, int8 strides, int columns)
{
    column = LESSER(column, (columns - 1) & -run);
    return offset_at(strides, group) + column / PANEL * strides.s1 + column % PANEL;
}

// For each pixel of a work group's tile, finds its place among the outputs, and its window's offset
// and corner in the input. The tiles that read the same pixels follow one another, and so find them
// in the cache.
#define OPEN_TILE(tile_pixels, tile_columns)                                                  \
    local int4 places[tile_pixels], corners[tile_pixels];                                     \
    const uint tile = get_global_id(0) / GROUP;                                               \
    const uint tiles_across = (shape.s0 + tile_columns - 1) / tile_columns;                   \
    const int first_pixel = tile / tiles_across * tile_pixels;                                \
    const int first_column = tile % tiles_across * tile_columns;                              \
    const int8 group = group_at(get_global_id(1), shape);                                     \
    for (int p = get_local_id(0); p < tile_pixels; p += GROUP) {                              \
        const int8 at = pixel_at(LESSER(first_pixel + p, pixels - 1), shape) + group;         \
        places[p] = at.s1234;                                                                 \
        corners[p] = corner_of(at, x_strides, stride, padding);                               \
    }                                                                                         \
    barrier(CLK_LOCAL_MEM_FENCE)

// Finishes a vector of sums, given its pixel and its first column within the tile.
#define FINISH_IN_TILE(sums, pixel, column)                                              \
    if (first_pixel + (pixel) < pixels && first_column + (column) < shape.s0)            \
        FINISH(sums, first_column + (column), ((int8)(0, places[pixel], group.s567)),    \
               LESSER(shape.s0 - first_column - (column), LANES))

// One or two quads as a vector.
#if LANES == 8
#define JOINED(quads) (values)((quads)[0], (quads)[1])
#else
#define JOINED(quads) (quads)[0]
#endif
