// Exact greedy non-maximum suppression. It takes the candidates best first, and tests each against
// the boxes kept so far. So it needs no table of pairs, and no cap on the candidates.

#include "postprocess/candidates.cl"
#include "postprocess/sort.cl"

// The boxes kept so far, as one array for each field, `room` long.
typedef struct {
    global float *left, *top, *right, *bottom;
    global int *label;
} kept_boxes;

typedef struct {
    float4 box;
    float score;
    int index, label;
} candidate;

typedef struct {
    global float *boxes, *scores;
    global int *classes, *indices;
    global const placement *place;
} results;

INLINE candidate open_key(ulong key, view boxes, int format, view labels, int classes,
                          int first_class, int image)
{
    const uint index = index_of(key) / classes;
    const int label = class_of(labels, first_class, image, index, index_of(key) % classes);
    return (candidate){read_box(boxes, format, image, index), score_of(key), index, label};
}

INLINE bool is_suppressed(candidate c, kept_boxes k, int first, int count, float iou,
                          int per_class)
{
    if (iou >= 1.0f)
        return false;
    for (int i = first; i < count; i += LANES) {
        const integer rivals =
            (i + LANE_IDS < count) & (per_class ? load_lanes(k.label + i) == c.label : (integer)-1);
        if (any_lane(rivals)
            && any_lane(rivals & overlaps(c.box, load_lanes(k.left + i), load_lanes(k.top + i),
                                          load_lanes(k.right + i), load_lanes(k.bottom + i), iou)))
            return true;
    }
    return false;
}

INLINE void write_row(results r, int row, float4 box, float score, int label, int index)
{
    vstore4(box, row, r.boxes);
    r.scores[row] = score;
    r.classes[row] = label;
    r.indices[row] = index;
}

INLINE void keep(candidate c, kept_boxes k, results r, int row)
{
    k.left[row] = c.box.x;
    k.top[row] = c.box.y;
    k.right[row] = c.box.z;
    k.bottom[row] = c.box.w;
    k.label[row] = c.label;
    write_row(r, row, place_box(r.place, c.box), c.score, c.label, c.index);
}

// The candidates, the rules, and the memory for the boxes that are kept.
#define SUPPRESSION                                                                  \
    VIEW(boxes), int format, VIEW(labels), int classes, int first_class, float iou,  \
    INPUT(given_iou), int per_class, global ulong *keys, long capacity,              \
    global uint *counts, global float *kept, int room

#define OPEN_SUPPRESSION(k)                                                          \
    OPEN_VIEW(boxes);                                                                \
    OPEN_VIEW(labels);                                                               \
    iou = given_iou_data ? *FIRST(const float, given_iou) : iou;                     \
    keys += image * capacity;                                                        \
    kept += 5L * room * image;                                                       \
    const kept_boxes k = {kept, kept + room, kept + 2L * room, kept + 3L * room,     \
                          (global int *)kept + 4L * room}

#define RESULTS                                                                      \
    int limit, global const placement *places, int place_stride, OUTPUT(out_boxes),  \
    OUTPUT(out_scores), OUTPUT(out_classes), OUTPUT(out_indices)

#define ROWS(type, name, width) (FIRST(type, name) + (long)image * limit * (width))

#define OPEN_RESULTS(r)                                                              \
    const results r = {ROWS(float, out_boxes, 4), ROWS(float, out_scores, 1),        \
                       ROWS(int, out_classes, 1), ROWS(int, out_indices, 1),         \
                       places + image * place_stride}

INLINE void clear_row(results r, int row) { write_row(r, row, (float4)0.0f, 0.0f, -1, -1); }

#if LANES == 16

// For CPUs. Each work item has one image, whose candidates are in `lists` that lie `apart`.
kernel void suppress(SUPPRESSION, int lists, long apart, RESULTS, OUTPUT(out_count))
{
    const int image = get_global_id(0);
    OPEN_SUPPRESSION(k);
    OPEN_RESULTS(r);

    // Complemented, the best key is on top of the heap. Only those that are reached get sorted.
    uint left = 0;
    for (int list = 0; list < lists; list++)
        for (uint i = 0; i < counts[image * lists + list]; i++)
            keys[left++] = ~keys[list * apart + i];
    make_heap(keys, left);

    int count = 0;
    while (left && count < limit) {
        const candidate c = open_key(~keys[0], boxes, format, labels, classes, first_class, image);
        left--;
        sift_down(keys, left, 0, keys[left]);
        if (!is_suppressed(c, k, 0, count, iou, per_class))
            keep(c, k, r, count++);
    }
    for (int row = count; row < limit; row++)
        clear_row(r, row);
    FIRST(int, out_count)[image] = count;
}

#else

// On a GPU no launch may be long, so the sorted candidates are taken in rounds. The host plans for
// as many as there could be, and a round with nothing to do returns at once.

// Before merge_runs. A work group sorts one run of an image's keys.
kernel void sort_candidates(global ulong *keys, long capacity, global const uint *counts,
                            global int *kept_counts)
{
    local ulong sorted[RUN_KEYS];
    const int image = get_global_id(1);
    const uint id = get_local_id(0), run = get_global_id(0) / GROUP;
    const uint count = run_length(run, RUN_KEYS, counts[image], RUN_KEYS);
    keys += image * capacity + (long)run * RUN_KEYS;
    for (uint i = id; i < count; i += GROUP)
        sorted[i] = keys[i];
    sort_run(sorted, count);
    for (uint i = id; i < count; i += GROUP)
        keys[i] = sorted[i];
    if (get_global_id(0) == 0)
        kept_counts[image] = 0;
}

#define BEATEN 0  // In the place of a key.

// Where many boxes are kept, one work group cannot test a round against them all. So first each
// work item tests one candidate against the `span` boxes from `kept_offset` on.
kernel void screen(SUPPRESSION, long round_offset, int round_length, global const int *kept_counts,
                   long kept_offset, int span)
{
    const int image = get_global_id(1);
    const long i = round_offset + work_id(0);
    OPEN_SUPPRESSION(k);
    if (i >= LESSER(round_offset + round_length, (long)counts[image]) || keys[i] == BEATEN)
        return;
    const candidate c = open_key(keys[i], boxes, format, labels, classes, first_class, image);
    const int stop = LESSER(kept_offset + span, (long)kept_counts[image]);
    if (is_suppressed(c, k, kept_offset, stop, iou, per_class))
        keys[i] = BEATEN;
}

#define WORDS ((GROUP + 31) / 32)

// A work group has one image, and takes GROUP candidates at a time. Each work item tests one
// against the kept boxes, then against the better ones of its batch. What is left to do in order
// is only bits.
kernel void suppress_round(SUPPRESSION, long round_offset, int round_length, int screened,
                           global int *kept_counts, RESULTS)
{
    local float4 batch_box[GROUP];
    local int batch_label[GROUP], row_of[GROUP], next_count;
    local uint alive[GROUP], beaten_by[GROUP][WORDS];
    const int image = get_global_id(1), id = get_local_id(0);
    OPEN_SUPPRESSION(k);
    OPEN_RESULTS(r);
    const long stop = LESSER(round_offset + round_length, (long)counts[image]);
    int count = kept_counts[image];
    const int untested = screened ? count : 0;

    for (long start = round_offset; start < stop && count < limit; start += GROUP) {
        const ulong key = start + id < stop ? keys[start + id] : BEATEN;
        const candidate c = open_key(key == BEATEN ? make_key(0.0f, 0) : key, boxes, format, labels,
                                     classes, first_class, image);
        const bool survives =
            key != BEATEN && !is_suppressed(c, k, untested, count, iou, per_class);
        batch_box[id] = c.box;
        batch_label[id] = c.label;
        alive[id] = survives;
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int word = 0; word < WORDS; word++) {
            uint bits = 0;
            for (int j = 32 * word; survives && j < LESSER(id, 32 * word + 32); j++) {
                const float4 b = batch_box[j];
                if (alive[j] && (!per_class || batch_label[j] == c.label) && iou < 1.0f
                    && overlaps(c.box, b.x, b.y, b.z, b.w, iou))
                    bits |= 1u << j;
            }
            beaten_by[id][word] = bits;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        if (id == 0) {
            uint winners[WORDS] = {0};
            int row = count;
            for (int j = 0; j < GROUP; j++) {
                uint beaten = !alive[j] || row == limit;
                for (int word = 0; word < WORDS; word++)
                    beaten |= beaten_by[j][word] & winners[word];
                // An index that is not a constant would move the array out of the registers.
#pragma unroll
                for (int word = 0; word < WORDS; word++)
                    winners[word] |= (uint)(!beaten && word == j / 32) << j;
                row_of[j] = beaten ? -1 : row++;
            }
            next_count = row;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        count = next_count;
        if (row_of[id] >= 0)
            keep(c, k, r, row_of[id]);
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (id == 0)
        kept_counts[image] = count;
}

// After the last round. A work item clears one row, unless a box was kept there.
kernel void clear_unused(global const int *kept_counts, RESULTS, OUTPUT(out_count))
{
    const int row = get_global_id(0), image = get_global_id(1), count = kept_counts[image];
    OPEN_RESULTS(r);
    if (row >= count && row < limit)
        clear_row(r, row);
    if (row == 0)
        FIRST(int, out_count)[image] = count;
}

#endif

// Copies the kept boxes' rows of `source`, [batch, box, points, depth]. With `are_points`, the
// first two of each depth are a position, and go to the frame. A work item has one point.
kernel void follow(VIEW(source), int points, int depth, int are_points, int limit, INPUT(indices),
                   global const placement *places, int place_stride, OUTPUT(out))
{
    OPEN_VIEW(source);
    const int row = work_id(0), point = get_global_id(1), image = get_global_id(2);
    if (row >= limit)
        return;
    const int index = ROWS(const int, indices, 1)[row];
    global float *values = ROWS(float, out, points * depth) + ((long)row * points + point) * depth;
    for (int d = 0; d < depth; d++)
        values[d] = index < 0 ? 0.0f : read_at(source, image, index, point, d);
    if (are_points && index >= 0)
        vstore2(place_point(places + image * place_stride, vload2(0, values)), 0, values);
}
