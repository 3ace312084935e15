// Col2Im. The axes are x, y, z, the channels and the batch. Each output adds up the taps that fall
// on it. In `x`, a block's taps lie `tap_steps` apart, and the blocks lie `block_steps` apart.

#include "ops/outputs.cl"

// The taps along one axis that fall on a place, which are `period` apart from `tap` on. The first
// belongs to `block`, and each later one to an earlier block.
typedef struct { int tap, block, count; } Taps;

INLINE Taps taps_at(int place, int taps, int stride, int dilation, int period, int blocks)
{
    const int beyond = GREATER(place - (blocks - 1) * stride, 0);
    const int last = LESSER(place / dilation, taps - 1);
    int tap = (beyond + dilation - 1) / dilation;
    if (dilation == 1)
        tap += (place - tap) % stride;
    while (tap <= last && (place - tap * dilation) % stride)
        tap++;
    return (Taps){tap, (place - tap * dilation) / stride, tap > last ? 0 : (last - tap) / period + 1};
}

KERNEL void fold(TENSOR(x), int4 size, int4 window, int4 stride, int4 dilation, int4 padding,
                 int4 period, int4 tap_steps, int4 block_steps, OUTPUTS)
{
#define TAPS(a, place) taps_at(place + padding.a, window.a, stride.a, dilation.a, period.a, size.a)
    const int3 back = period.xyz * dilation.xyz / stride.xyz;
    const int3 onward = period.xyz * tap_steps.xyz - back * block_steps.xyz;
    FOR_EACH_OUTPUT(i, at, count) {
        const Taps u = TAPS(x, i), v = TAPS(y, at.s1), w = TAPS(z, at.s2);
        const int3 corner = (int3)(u.tap, v.tap, w.tap) * tap_steps.xyz
                           + (int3)(u.block, v.block, w.block) * block_steps.xyz;
        const int start = OFFSET(x, i, at) + corner.x + corner.y + corner.z;
        VALUE total = 0;
        for (int kz = 0; kz < w.count; kz++)
        for (int ky = 0; ky < v.count; ky++) {
            VALUE part = 0;
            for (int kx = 0; kx < u.count; kx++)
                part += READ(x, start + kx * onward.x + ky * onward.y + kz * onward.z);
            total += part;
        }
        FINISH(total, i, at, 1);
    }
}
