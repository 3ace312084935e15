// What the GPU's kernels for convolution and matrix product share.
//
// The output's axes are its channels; then x, y, z and the batch, which number the pixels; and then
// three for the groups, each of which has its own weights. The input has the same axes.
//
// The weights are a matrix with a row for each tap and input channel, the channel running fastest.
// Its columns come in whole panels. Axis 0 of `w` steps to the next row, axis 1 to the next panel.
// Each tap has a multiple of GRAIN rows, of which those beyond its channels are zeros.
//
// A long sum is made in parts, which the third axis of the grid numbers. Each has `span` rows, and
// its results lie `part_step` after those of the part before.
//
// PANEL       the columns of a panel
// AXES        the axes along which a tap can be in the padding: 0, 2 or 3
// RUN         the channels of the input that one load fetches: 8 halves, 4 other values, or else 1
// GRAIN       the channels that a work item takes together, which is a multiple of RUN
// RAGGED      whether a pixel's last run may reach beyond its channels, into memory of any contents
// WEIGHT_RUN  the columns of the weights that one load fetches: 8 halves or 4 other values

#include "ops/outputs.cl"

#define PRODUCT                                                                          \
    TENSOR(x), TENSOR(w), global const int4 *reaches, int rows, int span, int part_step, \
    int4 size, int4 stride, int4 padding, int pixels, int8 shape, FUSED_PARAMETERS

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

// A run of inputs of which only the first `valid` are channels, with zeros in place of the rest.
INLINE input_run trimmed(input_run run, int valid)
{
#if RAGGED && RUN == 8
    return first_halves(run, valid);
#elif RAGGED
    return (quad)(run.s0, valid > 1 ? run.s1 : 0, valid > 2 ? run.s2 : 0, valid > 3 ? run.s3 : 0);
#else
    return run;
#endif
}

INLINE VALUE input_of(input_run run, int k)
{
    const quad four = JOIN(quad_of_, RUN)(run, k / 4);
    return k % 4 == 0 ? four.s0 : k % 4 == 1 ? four.s1 : k % 4 == 2 ? four.s2 : four.s3;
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

// Where the input lies that a row of the matrix multiplies. The host makes a table of these for a
// convolution, with an entry for each GRAIN rows, which spares the main loop all its divisions.
typedef struct {
    int4 by;       // What to add to a corner.
    int channels;  // How many there are from that input on.
} reach;

// An offset in bytes that has only 32 bits costs AMD's GPUs no arithmetic on the address.
#define REACH_AT(entry) \
    (*(global const reach *)((global const char *)reaches + (entry) * (uint)sizeof(reach)))
#define REACH_OF(row)                                     \
    (AXES ? REACH_AT((uint)LESSER(row, rows - 1) / GRAIN) \
          : (reach){(int4)((row) * (RUN > 1 ? 1 : x_strides.s0), 0, 0, 0), rows - (row)})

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
