// Convolution on a GPU, for an input with a few channels in any layout, such as a picture.
//
// A work group has 32 by 8 pixels, and takes the channels one at a time. It loads the patch of the
// input that its windows cover, so each value is fetched and tested against the borders only once.
// Each work item has 4 pixels below one another, by 8 columns.
//
// WINDOW_X, WINDOW_Y  the taps
// STRIDE_X, STRIDE_Y  the strides

#include "ops/product_gpu.cl"

#define TILE_X 32
#define TILE_Y 8
#define ITEM_PIXELS 4
#define TEAM (TILE_X * TILE_Y / ITEM_PIXELS)
#define COLUMNS (GROUP / TEAM * LANES)

#define PATCH_X ((TILE_X - 1) * STRIDE_X + WINDOW_X)
#define PATCH (PATCH_X * ((TILE_Y - 1) * STRIDE_Y + WINDOW_Y))
#define TAPS (WINDOW_X * WINDOW_Y)
#define SPAN ((ITEM_PIXELS - 1) * STRIDE_Y + WINDOW_Y)  // A work item's inputs in one column.
#define INPUT_LOADS ((PATCH + GROUP - 1) / GROUP)
#define WEIGHT_LOADS ((TAPS * COLUMNS + GROUP - 1) / GROUP)

// AMD's GPUs add a shared 64-bit offset for nothing. On Intel's it takes registers that are needed.
#ifdef __AMDGCN__
typedef long plane_offset;
#else
typedef int plane_offset;
#endif

// `tiles` is `shape` in work groups.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void convolve_patches(TENSOR(x), TENSOR(w), int channels, int4 size, int4 padding,
                      int8 tiles, int8 shape, FUSED_PARAMETERS)
{
    local float patch[INPUT_LOADS * GROUP];
    local values filters[WEIGHT_LOADS * GROUP / LANES];
    const uint id = get_local_id(0) % GROUP, tile = get_global_id(0) / GROUP;
    const int first_column = tile % tiles.s0 * COLUMNS;
    int8 at = position(tile / tiles.s0, tiles) * (int8)(1, TILE_X, TILE_Y, 1, 1, 1, 1, 1);
    const int4 corner = corner_of(at, x_strides, (int4)(STRIDE_X, STRIDE_Y, 1, 1), padding);

    // A place in the padding loads the image's first value, and then stores a zero.
    const int8 outer = (int8)((int4)0, at.hi);
    const int image = offset_at(x_strides, outer);
    int input_at[INPUT_LOADS];
    bool inside[INPUT_LOADS];
    EACH(n, INPUT_LOADS) {
        const int x = (id + n * GROUP) % PATCH_X, y = (id + n * GROUP) / PATCH_X;
        inside[n] = (uint)(corner.s1 + x) < size.x & (uint)(corner.s2 + y) < size.y;
        input_at[n] = inside[n] ? corner.s0 + x * x_strides.s1 + y * x_strides.s2 : image;
    }
    const int weight_at = column_at(first_column + id % COLUMNS, 1, outer, w_strides, shape.s0);
#define TAP(n) LESSER(id / COLUMNS + (n) * (GROUP / COLUMNS), TAPS - 1)

    const uint across = id % TILE_X, down = id % TEAM / TILE_X * ITEM_PIXELS, team = id / TEAM;
    local const float *own = patch + down * STRIDE_Y * PATCH_X + across * STRIDE_X;
    values sums[ITEM_PIXELS];
    EACH(p, ITEM_PIXELS) sums[p] = 0;

    // A step starts to load one channel, and meanwhile multiplies that of the step before.
    for (int channel = 0; channel <= channels; channel++) {
        const int next = LESSER(channel, channels - 1);
        float inputs[INPUT_LOADS];
        const plane_offset plane = (plane_offset)next * x_strides.s0;
        EACH(n, INPUT_LOADS) inputs[n] = READ(x, plane + input_at[n]);
        if (channel) EACH(kx, WINDOW_X) {
            float samples[SPAN];
            EACH(y, SPAN) samples[y] = own[y * PATCH_X + kx];
            EACH(ky, WINDOW_Y) {
                const values filter = filters[(ky * WINDOW_X + kx) * (COLUMNS / LANES) + team];
                EACH(p, ITEM_PIXELS) sums[p] += samples[p * STRIDE_Y + ky] * filter;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(n, INPUT_LOADS) patch[id + n * GROUP] = inside[n] ? inputs[n] : 0;
        EACH(n, WEIGHT_LOADS) ((local float *)filters)[id + n * GROUP] =
            READ(w, weight_at + (TAP(n) * channels + next) * PANEL);
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // The sums move up in turn, so that one copy of the fused operators serves them all.
    const int column = first_column + team * LANES;
    at.s12 += (int2)(across, down);
    const bool wanted = column < shape.s0 & at.s1 < shape.s1;
    const int count = wanted ? LESSER(shape.s2 - at.s2, ITEM_PIXELS) : 0;
#pragma unroll 1
    for (int done = 0; done < count; done++, at.s2++) {
        FINISH(sums[0], column, at, LESSER(shape.s0 - column, LANES));
        EACH(p, ITEM_PIXELS - 1) sums[p] = sums[p + 1];
    }
}
