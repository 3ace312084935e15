// A dense 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//
// A block of 4x4 outputs has 6x6 inputs. Those are transformed, each of the 36 results is
// multiplied with its own matrix of weights, and the products are transformed back. A work item
// does all this for `batch` blocks at a time, so that nothing in between goes to global memory. In
// the product, a block takes the place of a pixel. The axes are as in convolve.cl, and pack.cl
// has the weights' transform.
//
// The transforms mix a block's inputs, so a NaN, an infinity or an outlier would reach outputs that
// do not depend on it. Such a block is computed directly.
//
// CAPACITY  at least `batch` times the channels

#include "ops/convolve.cl"
#include "ops/tile_cpu.cl"
#include "ops/winograd.cl"

#define MAX_BATCH 24
// A block's largest input may be 2 to this power times as large as what each of its outputs reads.
#define SPREAD 8

#define EACH_OF(n, k) UNROLLED for (int k = 0; k < n; k++)

INLINE void transform_inputs(const values d[6], values t[6])
{
    const values even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    const values even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    t[0] = even_a - A * A * (d[2] - B * B * d[0]);
    t[1] = even_a + A * odd_a;
    t[2] = even_a - A * odd_a;
    t[3] = even_b + B * odd_b;
    t[4] = even_b - B * odd_b;
    t[5] = d[5] - B * B * d[3] - A * A * odd_a;
}

INLINE void transform_products(const values m[6], values y[4])
{
    const values sum_a = m[1] + m[2], difference_a = m[1] - m[2];
    const values sum_b = m[3] + m[4], difference_b = m[3] - m[4];
    y[0] = m[0] + sum_a + sum_b;
    y[1] = A * difference_a + B * difference_b;
    y[2] = A * A * sum_a + B * B * sum_b;
    y[3] = m[5] + A * A * A * difference_a + B * B * B * difference_b;
}

// These order as the magnitudes do, and NaN is the largest.
INLINE integer magnitude_bits(values x) { return WIDE(as_int)(x) & INT_MAX; }

// `peaks` has the magnitudes of the block's largest inputs. Every output reads one of the block's
// four middle pixels, or the pixel at the picture's edge that is nearest to one.
INLINE bool is_uneven(global const x_type *first, int8 strides, int2 corner, int2 size,
                      int channels, integer peaks)
{
    int lanes[LANES], peak = 0;
    store_lanes(peaks, lanes);
    EACH_OF(LANES, k) peak = GREATER(peak, lanes[k]);
    bool even = peak < as_int(1e30f);
    ROLLED for (int n = 0; even && n < 4; n++) {
        const int2 at = clamp(corner + (int2)(2 + n % 2, 2 + n / 2), (int2)0, size - 1) - corner;
        global const x_type *pixel = first + at.x * strides.s1 + at.y * strides.s2;
        even = false;
        ROLLED for (int c = 0; !even && c < channels; c += LANES) {
            const values some = LOAD_AT(x, pixel + LESSER(c, channels - LANES), 1, LANES);
            even = any_lane(magnitude_bits(some) >= peak - (SPREAD << 23));
        }
    }
    return !even;
}

// One output of a block, from `taps`, which has a row of PANEL weights for each tap and channel.
INLINE values directly(global const x_type *first, int8 strides, int2 corner, int2 size,
                       global const w_type *taps, int channels)
{
    values sum = 0;
    ROLLED for (int tap = 0; tap < 9; tap++, taps += channels * PANEL) {
        const int x = tap % 3, y = tap / 3;
        if ((uint)(corner.x + x) >= size.x || (uint)(corner.y + y) >= size.y)
            continue;
        global const x_type *pixel = first + x * strides.s1 + y * strides.s2;
        values part = 0;
        ROLLED for (int c = 0; c < channels; c++)
            part += JOIN(read_, x_type)(pixel + c) * load_lanes(taps + c * PANEL);
        sum += part;
    }
    return sum;
}

// Transforms one vector of channels of the block at `corner`. The 36 results go `pitch` apart.
INLINE void prepare(global const x_type *first, int8 strides, int8 corner, int4 size, float *target,
                    int pitch, integer *peaks)
{
    values d[6], t[6], columns[6][6];
    ROLLED for (int x = 0; x < 6; x++, first += strides.s1) {
        const uint height = (uint)(corner.s1 + x) < size.x ? size.y : 0;
        EACH_OF(6, y)
            d[y] = corner.s2 + y < height ? LOAD_AT(x, first + y * strides.s2, 1, LANES) : 0;
        EACH_OF(6, y) *peaks = GREATER(*peaks, magnitude_bits(d[y]));
        transform_inputs(d, t);
        EACH_OF(6, y) columns[y][x] = t[y];
    }
    ROLLED for (int y = 0; y < 6; y++) {
        transform_inputs(columns[y], t);
        EACH_OF(6, x) store_lanes(t[x], target), target += pitch;
    }
}

KERNEL void winograd(CONVOLUTION, int block, int last, int batch)
{
    const int first_panel = FIRST_PANEL, last_panel = LAST_PANEL;
    const int8 blocks = (int8)(1, (shape.s12 + 3) / 4, shape.s3, shape.hi);
    int next = get_global_id(2) * pixels + get_global_id(0) * band;
    const int stop = next + LESSER(band, pixels - (int)get_global_id(0) * band);
    global const w_type *weights =
        FIRST(const w_type, w) + offset_at(w_strides, group_of(position(next, blocks)));

    // The spare floats keep the 36 matrices out of one another's sets in the cache.
    const int pitch = batch * channels + 16;
    float inputs[36 * (CAPACITY + 16)] __attribute__((aligned(64)));
    values products[MAX_BATCH][VECTORS][6 * 6 + 1];
    int8 where[MAX_BATCH];
    bool uneven[MAX_BATCH];

    for (; next < stop; next += batch) {
        const int count = LESSER(batch, stop - next);
        for (int b = 0; b < count; b++) {
            where[b] = position(next + b, blocks) * (int8)(1, 4, 4, 1, 1, 1, 1, 1);
            const int8 corner = corner_of(where[b], stride, padding);
            global const x_type *first = FIRST(const x_type, x) + offset_at(x_strides, corner);
            integer peaks = 0;
            // The last vector overlaps the one before it.
            for (int channel = 0; channel < channels; channel += LANES) {
                const int c = LESSER(channel, channels - LANES);
                prepare(first + c, x_strides, corner, size, inputs + b * channels + c, pitch,
                        &peaks);
            }
            uneven[b] = is_uneven(first, x_strides, corner.s12, size.xy, channels, peaks);
        }

        for (int panel = first_panel; panel < last_panel; panel++) {
            for (int point = 0; point < 36; point++)
            for (int b = 0; b < count; b += PIXELS) {
                // Beyond the last block, the tile repeats it.
                const float *row[PIXELS];
                EACH_PIXEL(p) row[p] = inputs + point * pitch + LESSER(b + p, count - 1) * channels;
                global const w_type *column =
                    weights + panel * w_strides.s1 + point * channels * PANEL;
                values sum[PIXELS][VECTORS];
                EACH_SUM(p, v) sum[p][v] = 0;
                for (long c = 0; c < channels; c++, column += PANEL)
                    ACCUMULATE(sum, row[p][c], load_lanes(column + v * LANES))
                EACH_SUM(p, v) products[b + p][v][point] = sum[p][v];
            }

            for (int b = 0; b < count; b++) {
                const Place first = PLACE_OF(where[b]);
                const int2 inside = LESSER(shape.s12 - where[b].s12, (int2)4);
                int i = panel * PANEL;
                ROLLED for (int v = 0; v < VECTORS && i < shape.s0; v++, i += LANES) {
                    values y[4], columns[4][6], outputs[4][4];
                    EACH_OF(6, row) {
                        transform_products(products[b][v] + 6 * row, y);
                        EACH_OF(4, x) columns[x][row] = y[x];
                    }
                    EACH_OF(4, x) transform_products(columns[x], outputs[x]);
                    ROLLED for (int n = 0; uneven[b] && n < 16; n++) {
                        const int8 at = where[b] + (int8)(0, n % 4, n / 4, 0, 0, 0, 0, 0);
                        const int8 corner = corner_of(at, stride, padding);
                        outputs[n % 4][n / 4] = directly(
                            FIRST(const x_type, x) + offset_at(x_strides, corner), x_strides,
                            corner.s12, size.xy,
                            weights + panel * w_strides.s1 + 36 * channels * PANEL + v * LANES,
                            channels);
                    }
                    ROLLED for (int down = 0; down < inside.y; down++)
                    ROLLED for (int x = 0; x < inside.x; x++)
                        FINISH_VECTOR(outputs[x][down], i, MOVED(first, x, down));
                }
            }
        }
    }
}
