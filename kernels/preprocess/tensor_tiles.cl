// A batch of tiles from a tensor, in the model's type. Beyond its edges the tensor is mirrored.
//
// CPU  whether a work item has a row, and not one value

#include "common/mirror.cl"
#include "common/parameters.cl"
#include "common/types.cl"

// The vectors have x, y, z and the channel. `corners` has x, y, z and the item of each tile.
kernel void cut_tiles(OUTPUT(out), int4 tile, INPUT(source), int4 size, long4 strides,
                      long item_stride, INPUT(corners))
{
    const int y = work_id(1), plane = get_global_id(2), z = plane % tile.z;
    if (y >= tile.y)
        return;
    const int4 corner = vload4(plane / tile.z / tile.w, FIRST(const int, corners));
    global const uchar *row = FIRST(const uchar, source) + corner.w * item_stride
                              + plane / tile.z % tile.w * strides.w
                              + mirrored(corner.z + z, size.z) * strides.z
                              + mirrored(corner.y + y, size.y) * strides.y;
    global STORED(TARGET) *to = FIRST(STORED(TARGET), out) + ((long)plane * tile.y + y) * tile.x;
#if CPU
    if (corner.x >= 0 && corner.x + tile.x <= size.x && strides.x == sizeof(STORED(SOURCE))) {
        global const STORED(SOURCE) *from = (global const STORED(SOURCE) *)row + corner.x;
        for (int x = 0; x < tile.x; x++)
            cast((global uchar *)(to + x), (global const uchar *)(from + x));
        return;
    }
    for (int x = 0; x < tile.x; x++)
#else
    const int x = work_id(0);
    if (x < tile.x)
#endif
        cast((global uchar *)(to + x), row + mirrored(corner.x + x, size.x) * strides.x);
}
