// Many crops of one frame on a GPU. One kernel works out each box, and each of its rows and
// columns. That leaves the kernel for the pixels with no 64-bit division and no doubles.

#include "preprocess/crops.cl"

typedef struct {
    rectangle content;
    span x, y;
    int taps_x, taps_y;
} placement;

// A row or a column of results, as first_tap() describes it.
typedef struct { int start; float phase; } line;

// A crop has a line for each value of u, and then one for each value of v.
INLINE long first_line(global const crop_plan *p, long n) { return n * (p->width + p->height); }

INLINE placement place_box(global const crop_plan *p, float4 box)
{
    placement found;
    open_crop(p, box, &found.content, &found.x, &found.y);
    found.taps_x = tap_count(found.x);
    found.taps_y = tap_count(found.y);
    return found;
}

// The work group shares the lines of one box.
INLINE void write_lines(local const placement *box, int transposed, global line *lines)
{
    const int across = transposed ? box->content.height : box->content.width;
    for (int i = get_local_id(0); i < box->content.width + box->content.height;
         i += get_local_size(0)) {
        float phase;
        const span along = *(i < across ? &box->x : &box->y);
        const int start = first_tap(along, i < across ? i : i - across, &phase);
        lines[i] = (line){start, phase};
    }
}

// A work group has one box.
kernel void place_crops(global const crop_plan *table, VIEW(boxes), VIEW(count),
                        global placement *placements, global line *lines)
{
    OPEN_VIEW(boxes);
    OPEN_VIEW(count);
    local placement shared;
    const long n = get_global_id(1);
    if (get_local_id(0) == 0)
        placements[n] = shared = place_box(table, box_at(boxes, count, n));
    barrier(CLK_LOCAL_MEM_FENCE);
    write_lines(&shared, table->transposed, lines + first_line(table, n));
}

// A work item has one pixel.
kernel void crops(global const crop_plan *table, OUTPUT(out), FRAME_PARAMETERS,
                  global const placement *placements, global const line *lines)
{
    const long n = get_global_id(2);
    const frame f = FRAME(table->frame_width, table->decode);
    global const placement *box = placements + n;
    canvas c = canvas_at(table, FIRST(element, out), n);
    c.content = box->content;
    int u, v;
    if (find_result(&c, work_id(0), work_id(1), &u, &v)) {
        lines += first_line(table, n);
        const line column = lines[u], row = lines[count_u(&c) + v];
        const colour value =
            filter_crop(GIVE_FRAME(&f), box->x, box->y, (int2)(box->taps_x, box->taps_y),
                        column.start, column.phase, row.start, row.phase, (int2)0, 0);
        write_results(&c, u, v, finish(&f, &c, value));
    }
}
