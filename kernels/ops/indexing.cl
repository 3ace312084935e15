// Reading and writing at indices that are on the device.
//
// An index has `depth` components, `index_step` apart. Component k picks one of `lengths[k]` places
// that lie `steps[k]` apart, and counts from the end if it is negative. An index that is out of
// range reads zero and writes nothing, and is reported.
//
// REDUCTION  how a scatter combines: 0 replaces, 1 adds, 2 multiplies, 3 and 4 keep the larger or
//            the smaller value
// ATOMIC_BYTES  the size of an element if work items may update the same one, and otherwise 0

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

INLINE VALUE updated(VALUE old, VALUE update)
{
    return REDUCTION == 1   ? old + update
           : REDUCTION == 2 ? old * update
           : REDUCTION == 3 ? (LARGER(old, update) ? old : update)
           : REDUCTION == 4 ? (SMALLER(old, update) ? old : update)
                            : update;
}

#if ATOMIC_BYTES == 8
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define BITS ulong
#define EXCHANGE atom_xchg
#else
#define BITS uint
#define EXCHANGE atomic_xchg
#endif

#if ATOMIC_BYTES
// Takes the element out, and puts the result back. What another work item has put there meanwhile
// is the next update. Unlike with compare-and-swap, no work is repeated when many items collide.
INLINE void update_atomically(volatile global BITS *element, VALUE update)
{
    const VALUE neutral = REDUCTION == 3 ? LOWEST : REDUCTION == 4 ? HIGHEST : REDUCTION == 2;
    const BITS empty = JOIN(as_, BITS)(neutral);
    for (BITS next = JOIN(as_, BITS)(update); next != empty;) {
        const VALUE old = JOIN(as_, VALUE)(EXCHANGE(element, empty));
        next = EXCHANGE(element, JOIN(as_, BITS)(updated(old, JOIN(as_, VALUE)(next))));
    }
}
#endif

// A work item applies `n` updates in turn.
KERNEL void scatter(TENSOR(x), int n, int x_step, int next_index, INDICES, OUTPUTS)
{
    FOR_EACH_OUTPUT(i, at, count) {
        for (int k = 0, place; k < n; k++) {
            if (LOCATE(OFFSET(index, i, at) + k * next_index, &place)) {
                place += OFFSET(out, i, at);
                const VALUE update = READ(x, OFFSET(x, i, at) + k * x_step);
#if ATOMIC_BYTES
                update_atomically(FIRST(BITS, out) + place, update);
#else
                STORE(out, place, 0, 1, updated(REDUCTION ? READ(out, place) : update, update));
#endif
            }
        }
    }
}

#endif
