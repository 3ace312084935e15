// Subsampling chroma for a frame that says where its samples lie, with a triangle as the filter.
//
// SAMPLE_BYTES  1 or 2

#include "common/lanes.cl"
#include "common/parameters.cl"

// The weight of a pixel for the sample at `place`, where samples are 1 << `sub` pixels apart.
INLINE float weight_of(int pixel, float place, int sub)
{
    const float apart = 1 << sub;
    return fmax(1 - fabs(pixel - place) / apart, 0.0f) / apart;
}

// `full` has a 16-bit sample for each pixel, of which those from `covered.lo` up to `covered.hi`
// are known. `site` is where the first sample lies. `levels` has a gain, a bias and the highest level.
kernel void subsample(OUTPUT(out), long pitch, int stride, INPUT(full), int width, int4 covered,
                      int2 sub, float2 site, float4 levels, int unused_bits)
{
    const int2 at = (covered.lo >> sub) + (int2)(get_global_id(0), get_global_id(1));
    const int2 first = at << sub;
    if (first.x >= covered.z || first.y >= covered.w)
        return;
    float sum = 0;
    for (int y = first.y - sub.y; y <= first.y + 2 * sub.y; y++) {
        global const ushort *row =
            FIRST(const ushort, full) + (long)clamp(y, covered.y, covered.w - 1) * width;
        for (int x = first.x - 1; x <= first.x + 2; x++)
            sum += row[clamp(x, covered.x, covered.z - 1)] * weight_of(x, first.x + site.x, sub.x)
                   * weight_of(y, first.y + site.y, sub.y);
    }
    const int level = convert_int_rte(clamp(sum * levels.x + levels.y, 0.0f, levels.z));
    global uchar *target = FIRST(uchar, out) + at.y * pitch + (long)at.x * stride;
#if SAMPLE_BYTES == 1
    *target = level;
#else
    *(global ushort *)target = level << unused_bits;
#endif
}
