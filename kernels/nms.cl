// Exact greedy non-maximum suppression, in two launches. `candidates` collects a key for every
// score above the threshold. `suppress` takes them best first, and tests each against the boxes
// kept so far: so it needs no table of pairs, and no cap on the candidates.
//
// A key's index is box * classes + class. Each image has room for `capacity` keys.
//
// RUN      the boxes that a work item of `candidates` has: 1 on a GPU, or a multiple of 16
// LEADERS  on a GPU, the keys that are sorted first; each image has room for that many more

typedef struct {
    view boxes;
    int format, image, classes;
    float threshold;
    global ulong *keys;
    global uint *count;
} collector;

INLINE void offer(const collector *c, float score, uint box, uint label)
{
    if (score > c->threshold && all(isfinite(read_box(c->boxes, c->format, c->image, box))))
        c->keys[atomic_inc(c->count)] = make_key(score, box * c->classes + label);
}

INLINE bool any_lane(integer condition)
{
#if LANES == 1
    return condition;
#else
    const int8 eight = condition.lo | condition.hi;
    const long2 two = as_long2(eight.lo | eight.hi);
    return two.x | two.y;
#endif
}

INLINE void offer_lanes(const collector *c, real scores, integer boxes, integer labels)
{
    if (!any_lane(scores > c->threshold))
        return;
    float score[LANES];
    int box[LANES], label[LANES];
    store_lanes(scores, score);
    store_lanes(boxes, box);
    store_lanes(labels, label);
    for (int i = 0; i < LANES; i++)
        offer(c, score[i], box[i], label[i]);
}

kernel void candidates(VIEW(boxes), int format, VIEW(scores), VIEW(objectness), int n, int classes,
                       float threshold, int multi_label, global ulong *keys, long capacity,
                       global uint *counts)
{
    OPEN_VIEW(boxes);
    OPEN_VIEW(scores);
    OPEN_VIEW(objectness);
    const int image = get_global_id(1), first = work_id(0) * RUN, count = LESSER(n - first, RUN);
    const collector c = {boxes,         format, image, classes, threshold, keys + image * capacity,
                         counts + image};
    if (count <= 0)
        return;

#if LANES == 16
    // Where a box's classes lie side by side, the lanes are classes.
    if (classes >= 16 && abs(scores.strides.s2) < abs(scores.strides.s1)) {
        for (int box = first; box < first + count; box++) {
            const float factor = present(objectness) ? read_at(objectness, image, box, 0, 0) : 1.0f;
            float16 best = -INFINITY;
            int16 labels = 0;
            for (int k = 0; k < classes; k += 16) {
                const float16 x = factor
                                  * read_run(address(scores, image, box, k, 0), scores.strides.s2,
                                             scores.kind, classes - k);
                if (multi_label)
                    offer_lanes(&c, x, (int16)box, k + LANE_IDS);
                else
                    keep_best(x, k + LANE_IDS, &best, &labels);
            }
            if (any_lane(best > threshold)) {
                float score[16];
                int label[16], top = 0;
                vstore16(best, 0, score);
                vstore16(labels, 0, label);
                for (int i = 1; i < 16; i++)
                    top = make_key(score[i], label[i]) > make_key(score[top], label[top]) ? i : top;
                offer(&c, score[top], box, label[top]);
            }
        }
        return;
    }
#endif

    // Otherwise they are boxes, and a run is long enough for each class to be read as a stream.
    real factor[RUN / LANES], best[RUN / LANES];
    integer labels[RUN / LANES];
    for (int i = 0; i * LANES < count; i++) {
        const int box = first + i * LANES;
        factor[i] = present(objectness) ? read_run(address(objectness, image, box, 0, 0),
                                                   objectness.strides.s1, objectness.kind, n - box)
                                        : (real)1.0f;
        best[i] = -INFINITY;
        labels[i] = 0;
    }
    int plain = 0, done = 0;  // The vectors and classes that the fast loop has dealt with.
#if LANES == 16
    if (!multi_label && scores.kind == 0 && scores.strides.s1 == 4) {
        const long step = scores.strides.s2 / 4;
        for (plain = count / 16; done + 8 <= classes; done += 8) {
            global const float *row = (global const float *)address(scores, image, first, done, 0);
            for (int i = 0; i < plain; i++) {
                float16 top = best[i];
                int16 label = labels[i];
#pragma unroll
                for (int k = 0; k < 8; k++)
                    keep_best(factor[i] * vload16(i, row + k * step), (int16)(done + k), &top,
                              &label);
                best[i] = top;
                labels[i] = label;
            }
        }
    }
#endif
    for (int k = 0; k < classes; k++) {
        for (int i = k < done ? plain : 0; i * LANES < count; i++) {
            const int box = first + i * LANES;
            const real x = factor[i]
                           * read_run(address(scores, image, box, k, 0), scores.strides.s1,
                                      scores.kind, n - box);
            if (multi_label)
                offer_lanes(&c, x, box + LANE_IDS, (integer)k);
            else
                keep_best(x, (integer)k, best + i, labels + i);
        }
    }
    for (int i = 0; i * LANES < count; i++)
        offer_lanes(&c, best[i], first + i * LANES + LANE_IDS, labels[i]);
}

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

INLINE candidate open_key(ulong key, view boxes, int format, view labels, int classes, int image)
{
    const uint index = index_of(key) / classes;
    const int label = present(labels) ? convert_int_sat_rte(read_at(labels, image, index, 0, 0))
                                      : index_of(key) % classes;
    return (candidate){read_box(boxes, format, image, index), score_of(key), index, label};
}

INLINE bool is_suppressed(candidate c, kept_boxes k, int count, float iou, int per_class)
{
    if (iou >= 1.0f)
        return false;
    for (int i = 0; i < count; i += LANES) {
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

#if LANES == 1
INLINE ulong key_at(global const uchar *keys, long stride, uint i)
{
    return ((global const ulong *)keys)[i];
}
#endif

#define RESULT(name) global uchar *name, long name##_offset
#define RESULT_ROW(type, name, width) \
    ((global type *)(name + name##_offset) + (long)image * (width))

// A work group an image. On a CPU that is one work item.
kernel void suppress(VIEW(boxes), int format, VIEW(labels), int classes, float iou, int per_class,
                     int limit, global ulong *keys, long capacity, global uint *counts,
                     global float *work, int room, global const placement *places, int place_stride,
                     RESULT(out_boxes), RESULT(out_scores), RESULT(out_classes),
                     RESULT(out_indices), RESULT(out_count))
{
    OPEN_VIEW(boxes);
    OPEN_VIEW(labels);
    const int image = get_group_id(0), id = get_local_id(0);
    const results r = {RESULT_ROW(float, out_boxes, 4L * limit),
                       RESULT_ROW(float, out_scores, limit), RESULT_ROW(int, out_classes, limit),
                       RESULT_ROW(int, out_indices, limit), places + image * place_stride};
    work += 5L * room * image;
    const kept_boxes k = {work, work + room, work + 2L * room, work + 3L * room,
                          (global int *)work + 4L * room};
    keys += image * capacity;
    const uint total = counts[image];
    int count = 0;

#if LANES == 16
    // Complemented, the best key is on top of the heap. Only those that are reached get sorted.
    for (uint i = 0; i < total; i++)
        keys[i] = ~keys[i];
    make_heap(keys, total);
    for (uint left = total; left && count < limit;) {
        const candidate c = open_key(~keys[0], boxes, format, labels, classes, image);
        left--;
        sift_down(keys, left, 0, keys[left]);
        if (!is_suppressed(c, k, count, iou, per_class))
            keep(c, k, r, count++);
    }
#else
    // The group takes GROUP candidates at a time. Each work item tests one against the kept boxes,
    // then against the better ones of its batch. What is left to do in order is only bits.
#define WORDS ((GROUP + 31) / 32)
    local float4 batch_box[GROUP];
    local int batch_label[GROUP], row_of[GROUP], next_count;
    local uint alive[GROUP], beaten_by[GROUP][WORDS];

    local selection state;

    // The limit is usually reached within the best few, so of many only those are sorted at first.
    const uint leaders = total > LEADERS ? LEADERS : 0;
    global ulong *best = keys + capacity - LEADERS;
    select_keys(&state, (global const uchar *)keys, 0, total, leaders, best);
    sort_keys(best, leaders);
    for (uint start = 0; start < total && count < limit; start += GROUP) {
        sort_keys(keys, start == leaders ? total : 0);
        const bool exists = start + id < total;
        const ulong key = (start < leaders ? best : keys)[exists ? start + id : start];
        const candidate c = open_key(key, boxes, format, labels, classes, image);
        const bool survives = exists && !is_suppressed(c, k, count, iou, per_class);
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
                winners[j / 32] |= (uint)!beaten << j;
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
#endif

    for (int row = count + id; row < limit; row += get_local_size(0))
        write_row(r, row, (float4)0.0f, 0.0f, -1, -1);
    if (id == 0) {
        *RESULT_ROW(int, out_count, 1) = count;
        counts[image] = 0;  // Ready for the next call, which saves it a launch.
    }
}

// Copies the kept boxes' rows of `source`, [batch, box, points, depth]. With `are_points`, the
// first two of each depth are a position, and go to the frame. A work item has one point.
kernel void follow(VIEW(source), int points, int depth, int are_points, int limit, RESULT(indices),
                   global const placement *places, int place_stride, RESULT(out))
{
    OPEN_VIEW(source);
    const int row = work_id(0), point = get_global_id(1), image = get_global_id(2);
    if (row >= limit)
        return;
    const int index = RESULT_ROW(int, indices, limit)[row];
    global float *values = RESULT_ROW(float, out, (long)limit * points * depth)
                           + ((long)row * points + point) * depth;
    for (int d = 0; d < depth; d++)
        values[d] = index < 0 ? 0.0f : read_at(source, image, index, point, d);
    if (are_points && index >= 0)
        vstore2(place_point(places + image * place_stride, vload2(0, values)), 0, values);
}
