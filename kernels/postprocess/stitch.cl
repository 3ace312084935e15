// Putting one tile's result into the whole. Tiles come in C order, a launch for each.
//
// Both are planes of slices of rows. With the channels first there is a plane for each channel.
// With the channels last there is one, whose pixels have `depth` values.
//
// Around each seam, one tile fades into the next over `reach` pixels on either side. The result is
// the weighted mean of the tiles, though nothing is cleared or divided afterwards: a tile is mixed
// in by its share of the weight so far.
//
// CPU     whether a work item has a row, and not one value
// AXES    how many axes are tiled: x, then y, then z
// BYTES   the size of a value
// BLEND   0 if `reach` is 0. Otherwise the type: 1 for float32, 2 for float16, 3 for uint8

#include "common/lanes.cl"
#include "common/parameters.cl"

#if BYTES == 1
typedef uchar bits;
#elif BYTES == 2
typedef ushort bits;
#elif BYTES == 4
typedef uint bits;
#else
typedef ulong bits;
#endif

#if BLEND == 1
#define READ(at) as_float(*(at))
#define WRITE(value, at) (*(at) = as_uint(value))
#elif BLEND == 2
#define READ(at) vload_half(0, (global const half *)(at))
#define WRITE(value, at) vstore_half(value, 0, (global half *)(at))
#else
#define READ(at) (float)*(at)
#define WRITE(value, at) (*(at) = (bits)((value) + 0.5f))
#endif

// Where a tile's result starts along one axis, and its seams with the tiles before and after it.
typedef struct {
    int corner, before, after, reach;
} span;

INLINE span span_of(global const int *place, int axis, int reach)
{
    place += 1 + 3 * axis;
    return axis < AXES ? (span){place[0], place[1], place[2], reach} : (span){0, 0, 1, 0};
}

INLINE int first_pixel(span s) { return GREATER(s.before - s.reach, 0); }
INLINE int end_pixel(span s, int size) { return LESSER(s.after + s.reach, size); }

// From 0 before a seam to 1 after it, with no kink at either end. With no reach it is a step.
INLINE float fade(int pixel, int seam, int reach)
{
    const float t = limit((pixel - seam + reach + 0.5f) / GREATER(2.0f * reach, 0.25f), 0.0f, 1.0f);
    return t * t * (3 - 2 * t);
}

// `weights` has that of the earlier tiles, and this tile's own. This takes one more axis in.
INLINE float2 along(float2 weights, span s, int pixel)
{
    const float entered = fade(pixel, s.before, s.reach);
    return (float2)(weights.x + weights.y * (1 - entered),
                    weights.y * (entered - fade(pixel, s.after, s.reach)));
}

// `places` has the tile's item of the batch, and then three numbers of its span along each axis.
// The vectors have x, y and z, and `tile_size` ends with the number of planes.
kernel void stitch(INPUT(tile), int4 tile_size, OUTPUT(out), int4 size, int depth, INPUT(places),
                   int4 reach)
{
    global const int *place = FIRST(const int, places);
    const span across = span_of(place, 0, reach.x), down = span_of(place, 1, reach.y),
               deep = span_of(place, 2, reach.z);
    const int slice = work_id(2), plane = AXES > 2 ? slice / tile_size.z : slice;
    const int y = down.corner + work_id(1), z = AXES > 2 ? deep.corner + slice % tile_size.z : 0;
    if (y < first_pixel(down) || y >= end_pixel(down, size.y) || z < first_pixel(deep)
        || z >= end_pixel(deep, size.z))
        return;
    const long tile_row = (long)slice * tile_size.y + y - down.corner;
    global const bits *from = FIRST(const bits, tile) + tile_row * tile_size.x * depth;
    const long row = (((long)place[0] * tile_size.w + plane) * size.z + z) * size.y + y;
    global bits *to = FIRST(bits, out) + (row * size.x + across.corner) * depth;

    int i = (first_pixel(across) - across.corner) * depth;
    int stop = (end_pixel(across, size.x) - across.corner) * depth;
#if !CPU
    i += work_id(0);
    stop = LESSER(i + 1, stop);
#endif
#if BLEND
    // Earlier tiles have written only the slices, rows and columns around the seams with them.
    const bool written = y < down.before + down.reach || z < deep.before + deep.reach;
    const int shared = written ? stop : (across.before + across.reach - across.corner) * depth;
    const float2 outer = along(along((float2)(0, 1), deep, z), down, y);
    for (; i < LESSER(shared, stop); i++) {
        const float2 weights = along(outer, across, across.corner + i / depth);
        const float share = weights.x > 0 ? weights.y / (weights.x + weights.y) : 1;
        WRITE(READ(to + i) * (1 - share) + READ(from + i) * share, to + i);
    }
#endif
    for (; i < stop; i++)
        to[i] = from[i];
}
