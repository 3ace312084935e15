// Lists the places of the flags that are set. A work item has a block of BLOCK flags, which lie
// `step` apart, and `ends` has the number of flags that are set up to the end of each block.

#include "ops/outputs.cl"

KERNEL void compact(TENSOR(x), int step, TENSOR(ends), OUTPUTS)
{
    FOR_EACH_OUTPUT(i, at, count) {
        const int stop = READ(ends, OFFSET(ends, i, at));
        int next = i ? READ(ends, OFFSET(ends, i - 1, at)) : 0;
        // Each place is stored, and stays only if its flag is set. A branch would be slower.
        for (int k = 0; k < BLOCK && next < stop; k++) {
            STORE(out, next, 0, 1, i * BLOCK + k);
            next += READ(x, OFFSET(x, i, at) + k * step) != 0;
        }
    }
}
