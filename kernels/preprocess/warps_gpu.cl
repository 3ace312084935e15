// Many warps of one frame on a GPU. One kernel inverts each matrix, and another makes the pixels.

#include "preprocess/warps.cl"

// A work item has one matrix.
kernel void invert_warps(global const warp_plan *table, VIEW(matrices), VIEW(count), int total,
                         global inverse *inverses)
{
    OPEN_VIEW(matrices);
    OPEN_VIEW(count);
    const int n = work_id(0);
    if (n < total)
        inverses[n] = inverse_at(table, matrices, count, n);
}

// A work item has one pixel.
kernel void warps(global const warp_plan *restrict table, OUTPUT(out), FRAME_PARAMETERS,
                  global const inverse *restrict inverses)
{
    const long n = get_global_id(2);
    const frame f = FRAME(table->frame_width, table->decode);
    const canvas c = canvas_at(table, FIRST(element, out), n);
    int u, v;
    if (find_result(&c, work_id(0), work_id(1), &u, &v)) {
        const inverse m = inverses[n];
        write_results(&c, u, v, warp_pixels(GIVE_FRAME(&f), table, &c, look(table, &m, u, v)));
    }
}
