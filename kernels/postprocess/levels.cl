// Small steps between a model's output and a picture. The tensors are [1, channel, y, x].
//
// SOURCE  The type that to_floats reads, and that write_alpha writes

#include "common/types.cl"
#include "common/views.cl"

kernel void to_floats(OUTPUT(out), int width, int height, INPUT(samples), long4 samples_strides)
{
    const int x = get_global_id(0), y = get_global_id(1), channel = get_global_id(2);
    if (x >= width || y >= height)
        return;
    const view samples = {FIRST(const uchar, samples), samples_strides, 0};
    FIRST(float, out)[((long)channel * height + y) * width + x] =
        read_source(address(samples, 0, channel, y, x));
}

// The lowest and the highest finite value of each column.
kernel void column_ranges(global float2 *ranges, int width, int height, int channels, VIEW(picture))
{
    OPEN_VIEW(picture);
    const int x = get_global_id(0);
    if (x >= width)
        return;
    float low = INFINITY, high = -INFINITY;
    for (int channel = 0; channel < channels; channel++) {
        for (int y = 0; y < height; y++) {
            const float value = read_at(picture, 0, channel, y, x);
            low = isfinite(value) ? fmin(low, value) : low;
            high = isfinite(value) ? fmax(high, value) : high;
        }
    }
    ranges[x] = (float2)(low, high);
}

// Leaves black and white in the first item. One work item runs this.
kernel void merge_ranges(global float2 *ranges, int width)
{
    float low = INFINITY, high = -INFINITY;
    for (int x = 0; x < width; x++) {
        low = fmin(low, ranges[x].x);
        high = fmax(high, ranges[x].y);
    }
    ranges[0] = low < high ? (float2)(low, high) : (float2)(low == high ? low : 0.0f, INFINITY);
}

kernel void stretch(OUTPUT(out), int width, int height, VIEW(picture), global const float2 *ranges)
{
    OPEN_VIEW(picture);
    const int x = get_global_id(0), y = get_global_id(1), channel = get_global_id(2);
    if (x >= width || y >= height)
        return;
    // The halves keep the widest range finite.
    const float2 ends = 0.5f * ranges[0];
    FIRST(float, out)[((long)channel * height + y) * width + x] =
        (0.5f * read_at(picture, 0, channel, y, x) - ends.x) / (ends.y - ends.x);
}

// Adding the same to red, green and blue changes the luma, and leaves the chroma as it is.
kernel void replace_luma(OUTPUT(rgb), int width, int height, VIEW(luma), float black, float white,
                         float4 weights)
{
    OPEN_VIEW(luma);
    const int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height)
        return;
    global float *red = FIRST(float, rgb) + (long)y * width + x;
    const long plane = (long)width * height;
    const float3 old = (float3)(red[0], red[plane], red[2 * plane]);
    const float wanted = (read_at(luma, 0, 0, y, x) - black) / (white - black);
    const float3 changed = old + (wanted - dot(old, weights.xyz));
    red[0] = changed.x;
    red[plane] = changed.y;
    red[2 * plane] = changed.z;
}

INLINE float between(float a, float b, float share)
{
    return share > 0.0f && a != b ? a + (b - a) * share : a;
}

// Resizes `alpha` linearly into the fourth channel of a frame. `affine` has the scale and the
// shift from the frame's pixels to those of `alpha`, and `last` the last of those.
kernel void write_alpha(OUTPUT(frame), long pitch, int width, int height, VIEW(alpha),
                        float4 affine, int2 last)
{
    OPEN_VIEW(alpha);
    const int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height)
        return;
    const float2 at = clamp((float2)(x, y) * affine.lo + affine.hi, 0.0f, convert_float2(last));
    const int2 low = convert_int2(at), high = min(low + 1, last);
    const float2 share = at - convert_float2(low);
    const float above = between(read_at(alpha, 0, 0, low.y, low.x),
                                read_at(alpha, 0, 0, low.y, high.x), share.x);
    const float below = between(read_at(alpha, 0, 0, high.y, low.x),
                                read_at(alpha, 0, 0, high.y, high.x), share.x);
    const float value = between(above, below, share.y);
    global uchar *sample = FIRST(uchar, frame) + y * pitch + (4L * x + 3) * sizeof(STORED(SOURCE));
#if SOURCE == FLOAT16
    vstore_half(value, 0, (global half *)sample);
#elif SOURCE > FLOAT16
    *(global float *)sample = value;
#elif SOURCE == UINT16
    *(global ushort *)sample = convert_ushort_sat_rte(value);
#else
    *sample = convert_uchar_sat_rte(value);
#endif
}
