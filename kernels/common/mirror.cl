// Extending an axis past its ends.

#include "common/lanes.cl"

// The position that `i` shows. A mirror does not repeat the value at the edge.
INLINE int mirrored(int i, int length)
{
    if ((uint)i >= length) {
        const int period = GREATER(2 * length - 2, 1);
        i = GREATER(i, -i) % period;
        i = LESSER(i, period - i);
    }
    return i;
}
