// Reading and writing at indices that are on the device.
//
// An index has `depth` components, `index_step` apart. Component k picks one of `lengths[k]` places
// that lie `steps[k]` apart, and counts from the end if it is negative. An index that is out of
// range reads zero and writes nothing, and is reported.
//
// REDUCTION  how a scatter combines: 0 replaces, 1 adds, 2 multiplies, 3 and 4 keep the larger or
//            the smaller value

#include "ops/outputs.cl"

#define INDICES \
    TENSOR(index), int depth, int index_step, int8 lengths, int8 steps, FAULT(bad_index)

#define LOCATE(from, place)                                                                    \
    locate(FIRST(const index_type, index) + (from), depth, index_step, lengths, steps,         \
           bad_index_status, bad_index_code, place)

INLINE bool locate(global const index_type *index, int depth, int index_step, int8 lengths,
                   int8 steps, FAULT(bad_index), int *place)
{
    *place = 0;
    for (int k = 0; k < depth; k++, lengths = lengths.s12345670, steps = steps.s12345670) {
        const long given = index[k * index_step], i = given < 0 ? given + lengths.s0 : given;
        if (i < 0 || i >= lengths.s0) {
            REPORT(bad_index);
            return false;
        }
        *place += (int)i * steps.s0;
    }
    return true;
}

#if GATHER

KERNEL void gather(TENSOR(x), INDICES, OUTPUTS)
{
    FOR_EACH_OUTPUT(i, at, count) {
        values value = 0;
        int place;
        if (LANES == 1 || index_strides.s0 == 0) {
            if (LOCATE(OFFSET(index, i, at), &place))
                value = LOAD(x, OFFSET(x, i, at) + place, x_strides.s0, count);
        } else {
            VALUE lanes[LANES];
            for (int k = 0; k < LANES; k++) {
                const bool found = k < count && LOCATE(OFFSET(index, i + k, at), &place);
                lanes[k] = found ? READ(x, OFFSET(x, i + k, at) + place) : 0;
            }
            value = load_lanes(lanes);
        }
        FINISH(value, i, at, count);
    }
}

#else

// A work item applies `n` updates in turn. They are all those that could fall on the same element.
KERNEL void scatter(TENSOR(x), int n, int x_step, int next_index, INDICES, OUTPUTS)
{
    FOR_EACH_OUTPUT(i, at, count) {
        for (int k = 0, place; k < n; k++) {
            if (LOCATE(OFFSET(index, i, at) + k * next_index, &place)) {
                place += OFFSET(out, i, at);
                const VALUE update = READ(x, OFFSET(x, i, at) + k * x_step);
                const VALUE old = REDUCTION ? READ(out, place) : update;
                STORE(out, place, 0, 1,
                      REDUCTION == 1   ? old + update
                      : REDUCTION == 2 ? old * update
                      : REDUCTION == 3 ? (LARGER(old, update) ? old : update)
                      : REDUCTION == 4 ? (SMALLER(old, update) ? old : update)
                                       : update);
            }
        }
    }
}

#endif
