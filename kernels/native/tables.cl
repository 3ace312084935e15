// Small tables that Python would upload, for C hosts, which must not wait for an upload.
//
// BYTES  how many a work item of advance_state copies: 1 or 4

#include "common/parameters.cl"

#if BYTES == 4
typedef uint word;
#else
typedef uchar word;
#endif

// A work item writes one of the values.
kernel void put_numbers(OUTPUT(out), int8 values)
{
    int all[8];
    vstore8(values, 0, all);
    FIRST(int, out)[get_global_id(0)] = all[get_global_id(0)];
}

// 0, 1, 2 and so on up to `last`, which then repeats.
kernel void count_up(OUTPUT(out), int count, int last)
{
    const int i = get_global_id(0);
    if (i < count)
        FIRST(int, out)[i] = min(i, last);
}

// A run's output becomes the next run's input, unless a kernel has reported a fault.
kernel void advance_state(OUTPUT(state), INPUT(next), long size, global const int *status)
{
    const long i = get_global_id(0);
    if (i < size && !(status && *status))
        FIRST(word, state)[i] = FIRST(const word, next)[i];
}
