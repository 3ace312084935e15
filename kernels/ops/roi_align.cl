// RoiAlign. The axes are the channels, x, y and the regions, or for the input the batch.
//
// LARGEST  whether a bin takes the largest weighted corner of its samples, and not their mean

#include "ops/outputs.cl"

// The samples of one bin along one axis. Only those from `first` to `stop` can be in the picture.
typedef struct {
    VALUE start, length, count;
    int first, stop;
} Samples;

// A sample between two pixels. Outside the picture, `low` is -1.
typedef struct {
    int low, high;
    VALUE fraction;
} Between;

INLINE Samples samples_of(VALUE from, VALUE to, int bin, int bins, int wanted, int centred, int size)
{
    const VALUE length = (centred ? to - from : GREATER(to - from, 1)) / bins;
    Samples s = {from + bin * length, length, wanted ? wanted : ceil(length), 0, wanted};
    if (!wanted && s.count >= 1) {  // So that a huge region takes no longer than the picture.
        const VALUE density = s.count / length, most = LESSER(s.count, (VALUE)0x1p30f);
        s.first = LESSER(GREATER((-2 - s.start) * density - 1, 0), most);
        s.stop = LESSER(GREATER((size + 1 - s.start) * density + 1, 0), most);
    }
    return s;
}

INLINE Between between(Samples s, int k, int size)
{
    const VALUE free = s.start + (k + 0.5f) * s.length / s.count;
    const VALUE place = LESSER(GREATER(free, 0), size - 1);
    const int low = place;
    return (Between){free >= -1 && free <= size ? low : -1, LESSER(low + 1, size - 1), place - low};
}

KERNEL void roi_align(TENSOR(x), int4 size, TENSOR(rois), int corner_step, TENSOR(images),
                      float scale, int wanted, int centred, OUTPUTS)
{
#pragma OPENCL FP_CONTRACT OFF
#define EDGE(k) (READ(rois, OFFSET(rois, 0, at) + k * corner_step) * scale - 0.5f * centred)
#define CORNER(column, row) \
    LOAD(x, image + (column) * x_strides.s1 + (row) * x_strides.s2, x_strides.s0, count)
    FOR_EACH_OUTPUT(i, at, count) {
        const int image = i * x_strides.s0 + READ(images, OFFSET(images, 0, at)) * x_strides.s3;
        const Samples across = samples_of(EDGE(0), EDGE(2), at.s1, shape.s1, wanted, centred, size.x);
        const Samples down = samples_of(EDGE(1), EDGE(3), at.s2, shape.s2, wanted, centred, size.y);
        const VALUE total = GREATER(across.count, 0) * GREATER(down.count, 0);
        const bool all = total == (VALUE)(across.stop - across.first) * (down.stop - down.first);
        values result = LARGEST && all && total > 0 ? LOWEST : 0;

        for (int ky = down.first; ky < down.stop; ky++)
        for (int kx = across.first; kx < across.stop; kx++) {
            const Between u = between(across, kx, size.x), v = between(down, ky, size.y);
            values a = 0, b = 0, c = 0, d = 0;
            if (u.low >= 0 && v.low >= 0) {
                a = CORNER(u.low, v.low) * ((1 - u.fraction) * (1 - v.fraction));
                b = CORNER(u.high, v.low) * (u.fraction * (1 - v.fraction));
                c = CORNER(u.low, v.high) * ((1 - u.fraction) * v.fraction);
                d = CORNER(u.high, v.high) * (u.fraction * v.fraction);
            }
            result = LARGEST ? fmax(result, fmax(fmax(a, b), fmax(c, d))) : result + (a + b + c + d);
        }
        FINISH(LARGEST ? result : result / GREATER(total, 1), i, at, count);
    }
}
