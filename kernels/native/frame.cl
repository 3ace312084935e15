// Pre-processing for C hosts, whose frames have sizes that no plan has seen. The first kernel works
// out the geometry and the filter taps, and the whole frame is then one crop.

#include "preprocess/crops_gpu.cl"

// The placement of boxes.cl, for coordinates that count `unit` pixels of the tensor.
INLINE void write_way_back(global const crop_plan *p, float2 unit, global float *out)
{
    const int2 low = {p->bounds.left, p->bounds.top}, size = {p->bounds.width, p->bounds.height};
    const int2 target = resized(p, p->transposed ? size.yx : size);
    const int2 at = {placed(p, p->width - target.x), placed(p, p->height - target.y)};
    const int2 backwards = {p->backwards_x, p->backwards_y};
    const float2 step = convert_float2(size * (1 - 2 * backwards))
                        / convert_float2(p->transposed ? target.yx : target);
    const float2 origin = convert_float2(p->transposed ? at.yx : at);
    vstore2(step * (p->transposed ? unit.yx : unit), 0, out);
    vstore2(convert_float2(low + size * backwards) - origin * step, 1, out);
    vstore2(convert_float2(low), 2, out);
    vstore2(convert_float2(low + size), 3, out);
    out[8] = p->transposed;
}

// `given` has what does not depend on the frame's size. `turn` says whether the frame is transposed,
// and whether its x and its y run backwards. `sizes` has the tensor's, and then the one to cover.
// One work group runs this.
kernel void place_frame(INPUT(given), int frame_width, int4 roi, int4 turn, int4 sizes,
                        global crop_plan *table, global placement *placements, global line *lines,
                        global float *from_pixels, global float *from_shares)
{
    local placement shared;
    if (get_local_id(0) == 0) {
        *table = *FIRST(const crop_plan, given);
        table->frame_width = frame_width;
        table->width = sizes.s0;
        table->height = sizes.s1;
        table->cover_width = sizes.s2;
        table->cover_height = sizes.s3;
        table->bounds = (rectangle){roi.s0, roi.s1, roi.s2, roi.s3};
        table->transposed = turn.s0;
        table->backwards_x = turn.s1;
        table->backwards_y = turn.s2;
        write_way_back(table, (float2)1.0f, from_pixels);
        write_way_back(table, convert_float2(sizes.lo), from_shares);
        *placements = shared = place_box(table, convert_float4((int4)(roi.lo, roi.lo + roi.hi)));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    write_lines(&shared, turn.s0, lines);
}
