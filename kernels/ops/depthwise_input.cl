// For convolve_gpu.cl: a depthwise convolution that is computed in the place of loading an input.
//
// Its fused operators are the function `inner`, and `taps` are its weights. RUN is LANES.
//
// WINDOW_X, WINDOW_Y  the taps

// The weighted sum over the window at `corner`, for a vector of channels.
INLINE values window_sum(global const x_type *input, int8 strides, global const taps_type *weights,
                         int tap_stride, int4 corner, int4 size, int4 dilation)
{
    values sum = 0;
#pragma unroll 1
    for (int ky = 0; ky < WINDOW_Y; ky++) {
        const int y = ky * dilation.y;
        if ((uint)(corner.s2 + y) >= size.y)
            continue;
        EACH(kx, WINDOW_X) {
            const int x = kx * dilation.x, offset = corner.s0 + x * strides.s1 + y * strides.s2;
            const values sample =
                (uint)(corner.s1 + x) < size.x ? LOAD_AT(x, input + offset, 1, LANES) : (values)0;
            sum += sample * LOAD_AT(taps, weights + (ky * WINDOW_X + kx) * tap_stride, 1, LANES);
        }
    }
    return sum;
}
