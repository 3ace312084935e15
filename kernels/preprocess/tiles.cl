// A batch of tiles from one frame, pixel for pixel. Beyond its edges the frame is mirrored.

#include "common/mirror.cl"
#include "preprocess/run_write.cl"

typedef struct {
    int frame_width, width, height, transposed;
    rectangle roi;
    decoding decode;
    encoding encode;
    int backwards_x, backwards_y;
} tile_plan;

// The stored position of the upright pixel `i`.
INLINE int stored_position(int i, int origin, int length, int backwards)
{
    i = mirrored(i, length);
    return origin + (backwards ? length - 1 - i : i);
}

#define COLUMN(u) stored_position(corner.x + (u), p->roi.left, p->roi.width, p->backwards_x)
#define ROW(v) stored_position(corner.y + (v), p->roi.top, p->roi.height, p->backwards_y)

#if LANES == 1
// The run from the tile's pixel (x, y) on.
FRAME_INLINE void cut_run(TAKE_FRAME, global const tile_plan *p, int2 corner, int x, int y,
                          colour values[RUN])
{
#if !TRANSPOSED && !IMAGE
    if (COLUMN(x + RUN - 1) == COLUMN(x) + RUN - 1 && starts_run(f, COLUMN(x), RUN)) {
        const int column = COLUMN(x), row = ROW(y);
        UNROLL(i, RUN, values[i] = read_from_run(f, column, row, RUN, i));
        return;
    }
#endif
    UNROLL(i, RUN, values[i] = read_pixels(GIVE_FRAME(f), COLUMN(TRANSPOSED ? y : x + i),
                                           ROW(TRANSPOSED ? x + i : y), (int2)0, 0));
}
#endif

// `corners` has the left and top of each tile, in the upright frame.
kernel void cut_tiles(global const tile_plan *table, OUTPUT(out), FRAME_PARAMETERS, INPUT(corners))
{
    global const tile_plan *p = table;
    const long n = get_global_id(2);
    const int2 upright = vload2(n, FIRST(const int, corners));
    const int2 corner = p->transposed ? upright.yx : upright;
    const frame f = FRAME(p->frame_width, p->decode);
    const canvas c = {FIRST(element, out) + n * CHANNELS * p->width * p->height, p->width,
                      p->height, {0, 0, p->width, p->height}, p->transposed, p->encode};
#if LANES == 1
    if (!has_pixels(&c))
        return;
    const int y = work_id(1);
    if (writes_runs(&f, &c)) {
        colour values[RUN];
        cut_run(GIVE_FRAME(&f), p, corner, work_id(0) * RUN, y, values);
        write_run(&f, &c, work_id(0) * RUN, y, values);
        return;
    }
    FOR_EACH_PIXEL(x, &c) {
        const int u = c.transposed ? y : x, v = c.transposed ? x : y;
        const colour value = read_pixels(GIVE_FRAME(&f), COLUMN(u), ROW(v), (int2)0, 0);
        write_results(&c, u, v, finish(&f, &c, value));
    }
#else
    const int begin = band(count_v(&c), 0), end = band(count_v(&c), 1);
    for (int u = 0; u < count_u(&c); u += LANES) {
        int columns[LANES], first[2] = {INT_MAX, INT_MAX}, last[2] = {0, 0};
        for (int i = 0; i < LANES; i++) {
            columns[i] = COLUMN(u + i);
            first[i / 8] = LESSER(columns[i], first[i / 8]);
            last[i / 8] = GREATER(columns[i], last[i / 8]);
        }
        const bool near =
            fits_windows(&f, first[0], last[0], 2) && fits_windows(&f, first[1], last[1], 2);
        for (int v = begin; v < end; v++) {
            const colour value =
                near ? read_pixels(&f, load_lanes(columns), ROW(v), vload2(0, first), 2)
                     : read_pixels(&f, load_lanes(columns), ROW(v), (int2)0, 0);
            write_results(&c, u, v, finish(&f, &c, value));
        }
    }
#endif
}
