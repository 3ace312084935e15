// Frame to tensor in one pass: each result reads its own taps straight from the frame.
//
// TAPS_X, TAPS_Y  the taps on each axis if they are few, so that their loop unrolls; otherwise 0
// WINDOWS         as for gather()
// TILED           on a CPU, for a transposed frame: whether to work in tiles of 16 by 16
// UNSCALED        on a GPU, whether each row of results is a piece of a row of the frame

#include "preprocess/plan.cl"
#include "preprocess/run_write.cl"

// The results from entry u of the tables along x, and entry v of those along y. `place` is as for
// load_starts().
FRAME_INLINE colour resample(TAKE_FRAME, global const plan *p, axis x, axis y, int u, int v,
                             int place)
{
    const integer columns = load_starts(starts(p, x) + u, place, RUN);
    // The columns run backwards in a mirrored frame.
    global const int *at = starts(p, x) + u;
    const int2 first = LANES == 1 ? (int2)0 : (int2)(LESSER(at[0], at[7]), LESSER(at[8], at[15]));
    const int top = starts(p, y)[v];

    colour sum = BLACK;
#if TAPS_Y
#pragma unroll
#endif
    for (int j = 0; j < (TAPS_Y ? TAPS_Y : y.count); j++) {
        colour row = BLACK;
#if TAPS_X == 1
        row = read_pixels(GIVE_FRAME(f), columns, top + j, first, WINDOWS);
#else
#if TAPS_X
#pragma unroll
#endif
        for (int i = 0; i < (TAPS_X ? TAPS_X : x.count); i++)
            row =
                add_weighted(row, read_pixels(GIVE_FRAME(f), columns + i, top + j, first, WINDOWS),
                             load_weights(weights(p, x) + i * x.length + u, place, RUN));
#endif
        sum = TAPS_Y == 1 ? row : add_weighted(sum, row, (real)weights(p, y)[j * y.length + v]);
    }
    return sum;
}

#if LANES == 1

// The run from the tensor's pixel (x, y) on.
FRAME_INLINE void resample_run(TAKE_FRAME, global const plan *p, int x, int y, colour values[RUN])
{
#if UNSCALED && !IMAGE
    global const int *columns = starts(p, p->x) + x;
    // The last column repeats where the run reaches into the padding.
    if (columns[RUN - 1] == columns[0] + RUN - 1 && starts_run(f, columns[0], RUN)) {
        UNROLL(i, RUN, values[i] = read_from_run(f, columns[0], starts(p, p->y)[y], RUN, i));
        return;
    }
#endif
#if TRANSPOSED
    UNROLL(i, RUN, values[i] = resample(GIVE_FRAME(f), p, p->x, p->y, y, x + i, ALONE));
#else
    UNROLL(i, RUN, values[i] = resample(GIVE_FRAME(f), p, p->x, p->y, x + i, y, i));
#endif
}

// For GPUs: a work item has RUN pixels of the tensor. The tables have entries for the padding too,
// so that a run's entries are aligned wherever the content starts.
kernel void preprocess(PLAN_PARAMETERS)
{
    OPEN_PLAN(p, f, c);
    if (!has_pixels(&c))
        return;
    const int y = work_id(1);
    if (writes_runs(&f, &c)) {
        const int x = work_id(0) * RUN;
        colour values[RUN] = {{0.0f}};
        if (shows_content(&c, x, y, RUN))
            resample_run(GIVE_FRAME(&f), p, x, y, values);
        write_run(&f, &c, x, y, values);
        return;
    }
    FOR_EACH_PIXEL(x, &c) {
        int u, v;
        if (find_result(&c, x, y, &u, &v)) {
            const colour value = resample(GIVE_FRAME(&f), p, p->x, p->y, c.transposed ? y : x,
                                          c.transposed ? x : y, ALONE);
            write_results(&c, u, v, finish(&f, &c, value));
        }
    }
}

#elif TILED

INLINE void transpose(float16 *rows)
{
#pragma unroll
    for (int pass = 0; pass < 4; pass++) {
        float16 next[16];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            next[i] = (float16)(rows[2 * i].even, rows[2 * i + 1].even);
            next[i + 8] = (float16)(rows[2 * i].odd, rows[2 * i + 1].odd);
        }
#pragma unroll
        for (int i = 0; i < 16; i++)
            rows[i] = next[i];
    }
}

// The frame is read along its rows and the tensor written along its own, with a turn in between.
kernel void preprocess(PLAN_PARAMETERS)
{
    OPEN_PLAN(p, f, c);
    const axis x = p->x, y = p->y;
    for (int v = 16 * band(y.length / 16, 0), last = 16 * band(y.length / 16, 1); v < last;
         v += 16) {
        for (int u = 0; u < count_u(&c); u += 16) {
            float16 tile[3][16];
            for (int j = 0; j < 16; j++) {
                const colour value = resample(&f, p, x, y, u, v + j, ALONE);
                tile[0][j] = value.r;
                tile[1][j] = value.g;
                tile[2][j] = value.b;
            }
            for (int k = 0; k < 3; k++)
                transpose(tile[k]);
            for (int i = 0; i < LESSER(count_u(&c) - u, 16); i++) {
                const long at = (long)(c.content.top + u + i) * c.width + c.content.left + v;
                const colour value = {tile[0][i], tile[1][i], tile[2][i]};
                write_pixels(&c, at, 1, LESSER(count_v(&c) - v, 16), finish(&f, &c, value));
            }
        }
    }
    write_padding(&c);
}

#else

// For CPUs: a work item a band of rows, 16 pixels at a time.
kernel void preprocess(PLAN_PARAMETERS)
{
    OPEN_PLAN(p, f, c);
    const axis x = p->x, y = p->y;
    for (int v = band(count_v(&c), 0), last = band(count_v(&c), 1); v < last; v++)
        for (int u = 0; u < count_u(&c); u += LANES)
            write_results(&c, u, v, finish(&f, &c, resample(&f, p, x, y, u, v, ALONE)));
    write_padding(&c);
}

#endif
