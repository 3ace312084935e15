// The first step of non-maximum suppression: collecting a key for every score above the threshold.
//
// A key's index is box * classes + class, and each image has room for `capacity` keys. On a GPU an
// image has one list, whose count must start at zero. On a CPU each work item has its own.
//
// RUN  the boxes that a work item has: 1 on a GPU, or a multiple of 16

#include "postprocess/boxes.cl"
#include "postprocess/keys.cl"

typedef struct {
    view boxes, given;
    int format, image, classes, first_class;
    float threshold;
    global const int *wanted;  // The classes to keep, in order. With a count of 0, all are kept.
    int wanted_count;
    global ulong *keys;
    global uint *count;
} collector;

// The class of a box whose score is in `column`, unless the model has `given` the classes itself.
INLINE int class_of(view given, int first_class, int image, uint box, uint column)
{
    return present(given) ? convert_int_sat_rte(read_at(given, image, box, 0, 0))
                          : first_class + column;
}

INLINE bool is_wanted(const collector *c, uint box, uint column)
{
    if (c->wanted_count == 0)
        return true;
    const int label = class_of(c->given, c->first_class, c->image, box, column);
    int i = 0;
    while (i < c->wanted_count - 1 && c->wanted[i] < label)
        i++;
    return c->wanted[i] == label;
}

INLINE void offer(const collector *c, float score, uint box, uint label)
{
    if (score > c->threshold && is_wanted(c, box, label)
        && all(isfinite(read_box(c->boxes, c->format, c->image, box))))
        c->keys[atomic_inc(c->count)] = make_key(score, box * c->classes + label);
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

kernel void candidates(VIEW(boxes), int format, VIEW(scores), VIEW(objectness), VIEW(given), int n,
                       int classes, int first_class, float threshold, int multi_label,
                       global const int *wanted, int wanted_count, global ulong *keys,
                       long capacity, global uint *counts)
{
    OPEN_VIEW(boxes);
    OPEN_VIEW(given);
    OPEN_VIEW(scores);
    OPEN_VIEW(objectness);
    const int image = get_global_id(1), first = work_id(0) * RUN, count = LESSER(n - first, RUN);
    keys += image * capacity;
    collector c = {boxes, given, format, image, classes, first_class, threshold,
                   wanted, wanted_count, keys, counts + image};
    if (count <= 0)
        return;

#if LANES == 16
    c.keys += (long)first * (multi_label ? classes : 1);
    c.count = counts + image * get_global_size(0) + get_global_id(0);
    *c.count = 0;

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
