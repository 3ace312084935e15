// A model's picture into a frame. A step makes LANES blocks of pixels that share their chroma.
//
// CHANNELS     of the tensor: 1 or 3
// KIND         of the tensor, as for read_kind()
// TAPS         on both axes if they are as many and few, so that their loops unroll; otherwise 0
// WINDOWS      as for read_columns()
// UNSCALED     whether the tensor's rows are contiguous and need no filter
// INTERLEAVED  on a GPU, whether such a row has all the channels, as in NHWC
// REVERSED     whether those channels lie in it from last to first
// KEEPS        on a CPU, whether to keep filtered rows of the tensor for the next rows of the frame

#include "postprocess/frame_write.cl"
#include "postprocess/picture.cl"

// As in clbridge/postprocess/frame_plan.py.
#define KEPT_FLOATS 18432
#define KEPT_ROWS 32

// An axis has `count` taps for each of `length` pixels, from the start of the first run on.
typedef struct { int count, length, start, weights; } axis;

typedef struct {
    int left, top, right, bottom;  // The pixels to write.
    int length;                    // Of the tensor's rows.
    int kept, strip;               // The rows that are kept, and how many pixels of each.
    int unused_bits;               // The low ones of a sample.
    axis x, y;
    float gain[3], bias[3];        // From the tensor's channels to levels.
    float brightest;               // Of the levels, which are samples in grey and RGB.
    float peak;                    // Of the samples, without their unused bits.
    float mix[3][4];               // From levels to YUV, or to grey.
} plan;

// One image of the tensor, as [channel, y, x] with y and x as the frame has them.
typedef struct {
    global const uchar *data;
    long4 strides;
    global const int *words;  // The plan, with the tables that follow it.
    global const float *weights;
} picture;

// Rows of the tensor that are filtered along x, for one strip of the frame.
typedef struct {
    real *lines;
    int begin;                // The strip's first pixel.
    int rows[KEPT_ROWS];      // The row in each line, or -1.
    int at[DOWN][KEPT_ROWS];  // For each row of the blocks, where each tap's line starts.
} kept_rows;

#if SAMPLE_BYTES == 4

// A float32 frame holds measurements, so it keeps every value, and NaN as the mark of a masked one.
INLINE real in_range(const plan *p, real level) { return level; }
INLINE real to_level(const plan *p, int channel, real raw)
{
    return raw * p->gain[channel] + p->bias[channel];
}
INLINE real add_tap(real sum, real level, real weight)
{
    return weight == 0.0f ? sum : level * weight + sum;
}

#else

INLINE real add_tap(real sum, real level, real weight) { return level * weight + sum; }

INLINE real in_range(const plan *p, real level)
{
    return limit(level, FLOATING ? -p->brightest : 0.0f, p->brightest);
}

// Clamped before the filter, so that one wild value cannot stain its neighbours. NaN becomes 0.
INLINE real to_level(const plan *p, int channel, real raw)
{
    const real level = raw * p->gain[channel] + p->bias[channel];
    return in_range(p, FLOATING ? (level == level ? level : (real)0.0f) : level);
}

#endif

#define VALUE_BYTES (KIND ? 2 : 4)

#if UNSCALED && LANES == 1

#define PIXEL_BYTES (INTERLEAVED ? CHANNELS * VALUE_BYTES : VALUE_BYTES)

// The first byte of the run that has a channel from a column on.
INLINE global const uchar *run_at(const picture *in, int channel, int row, int column)
{
    const int first = !INTERLEAVED ? channel : REVERSED ? CHANNELS - 1 : 0;
    return in->data + first * in->strides.s1 + row * in->strides.s2 + (long)column * PIXEL_BYTES;
}

// Whether read_from_run() can start at this column, and at every RUN columns from there.
INLINE bool starts_run(const picture *in, int column)
{
    const long planes = INTERLEAVED || CHANNELS == 1 ? 0 : in->strides.s1;
    return is_aligned(run_at(in, 0, 0, column), in->strides.s2 | planes, RUN * PIXEL_BYTES);
}

// A channel of the pixel at `place` in the run from `column` on.
INLINE float read_from_run(const picture *in, int channel, int row, int column, int place)
{
    const int in_pixel = !INTERLEAVED ? 0 : REVERSED ? CHANNELS - 1 - channel : channel;
    const uint bits = load_from_run(run_at(in, channel, row, column), RUN * PIXEL_BYTES,
                                    place * PIXEL_BYTES + in_pixel * VALUE_BYTES, VALUE_BYTES);
    return KIND ? from_half(bits) : as_float(bits);
}

#endif

// The pixels from `u` on, from one row of the tensor. `place` is as for load_starts().
INLINE void filter_across(const plan *p, const picture *in, int row, int u, int place, real *value)
{
    global const uchar *data = in->data + row * in->strides.s2;
    global const int *column = in->words + p->x.start + u;
#if LANES == 16 && (UNSCALED || (KEEPS && WINDOWS))
#pragma unroll
    for (int k = 0; k < CHANNELS; k++)
        fetch_ahead(data + in->strides.s2 + k * in->strides.s1 + column[0] * in->strides.s3);
#endif
#if UNSCALED && LANES == 1
    if (place != ALONE) {
#pragma unroll
        for (int k = 0; k < CHANNELS; k++)
            value[k] = to_level(p, k, read_from_run(in, k, row, column[-place], place));
        return;
    }
#elif UNSCALED
    if (column[15] == column[0] + 15) {  // Not so at an edge, where the last column repeats.
        data += (long)column[0] * VALUE_BYTES;
#pragma unroll
        for (int k = 0; k < CHANNELS; k++)
            value[k] = to_level(p, k, read_run(data + k * in->strides.s1, VALUE_BYTES, KIND, 16));
        return;
    }
#endif
    const integer columns = load_starts(column, place, RUN);
    const int2 first = WINDOWS ? (int2)(LESSER(column[0], column[7]), LESSER(column[8], column[15]))
                               : (int2)0;
#pragma unroll
    for (int k = 0; k < CHANNELS; k++)
        value[k] = 0.0f;
#if TAPS && (WINDOWS || LANES == 1)
#pragma unroll
#else
#pragma unroll 1
#endif
    for (int i = 0; i < (TAPS ? TAPS : p->x.count); i++) {
        const real weight =
            load_weights(in->weights + p->x.weights + i * p->x.length + u, place, RUN);
#pragma unroll
        for (int k = 0; k < CHANNELS; k++) {
            const real level =
                to_level(p, k, read_columns(data + k * in->strides.s1, in->strides.s3, KIND,
                                            p->length, columns + i, first, WINDOWS));
            value[k] = TAPS == 1 ? level : add_tap(value[k], level, weight);
        }
    }
}

// Makes sure of the lines that the blocks of row `v` need, up to pixel `end`.
INLINE void keep_rows(const plan *p, const picture *in, int v, int end, kept_rows *kept)
{
#pragma unroll 1
    for (int dy = 0; dy < DOWN; dy++) {
#pragma unroll 1
        for (int j = 0; j < (TAPS ? TAPS : p->y.count); j++) {
            const int row = in->words[p->y.start + v + dy] + j, line = row % p->kept;
            const int at = kept->at[dy][j] = line * (p->strip / LANES) * CHANNELS;
            if (kept->rows[line] == row)
                continue;
            kept->rows[line] = row;
            real *to = kept->lines + at;
            for (int u = kept->begin; u < end; u += LANES, to += CHANNELS) {
                real value[CHANNELS];
                filter_across(p, in, row, u, ALONE, value);
#pragma unroll
                for (int k = 0; k < CHANNELS; k++)
                    to[k] = value[k];
            }
        }
    }
}

// The levels of the pixels from `u` on, in row `dy` of the blocks that start at row `v`.
INLINE void filter(const plan *p, const picture *in, const kept_rows *kept, int u, int v, int dy,
                   int place, real *value)
{
#pragma unroll
    for (int k = 0; k < CHANNELS; k++)
        value[k] = 0.0f;
#if TAPS && (KEEPS || LANES == 1)
#pragma unroll
#else
#pragma unroll 1
#endif
    for (int j = 0; j < (TAPS ? TAPS : p->y.count); j++) {
#if KEEPS
        const real *row =
            kept->lines + kept->at[dy][j] + (uint)(u - kept->begin) / LANES * CHANNELS;
#else
        real row[CHANNELS];
        filter_across(p, in, in->words[p->y.start + v + dy] + j, u, place, row);
#endif
        const float weight = in->weights[p->y.weights + j * p->y.length + v + dy];
#pragma unroll
        for (int k = 0; k < CHANNELS; k++)
            value[k] = TAPS == 1 ? row[k] : add_tap(value[k], row[k], (real)weight);
    }
#pragma unroll
    for (int k = 0; k < CHANNELS; k++)  // A cubic filter overshoots.
        value[k] = TAPS == 1 ? value[k] : in_range(p, value[k]);
}

// The bits of a component's samples.
INLINE WIDE(uint) component(const plan *p, int index, const real *levels)
{
#if YUV || COMPONENTS < CHANNELS
    real value = p->mix[index][3];
#pragma unroll
    for (int k = 0; k < CHANNELS; k++)
        value += levels[k] * p->mix[index][k];
#else
    const real value = levels[index % CHANNELS];
#endif
#if SAMPLE_BYTES == 4
    return WIDE(as_uint)(value);
#elif FLOATING
    return WIDE(convert_uint)(to_half(value));
#elif SAMPLE_BYTES == 2
    return WIDE(as_uint)(nearest_integer(limit(value, 0.0f, p->peak))) << p->unused_bits;
#else
    return WIDE(as_uint)(nearest_integer(YUV ? limit(value, 0.0f, 255.0f) : value));
#endif
}

// For each block of a step, the sum of a channel along one row.
INLINE real sum_across(real left, real right)
{
#if SUB_X && LANES == 16
    return (real)(left.even, right.even) + (real)(left.odd, right.odd);
#else
    return SUB_X ? left + right : left;
#endif
}

// The samples of one step, `u` and `v` pixels from the start of the first run. `place` is that of
// its first pixel.
INLINE void encode_blocks(const plan *p, const picture *in, const kept_rows *kept, int u, int v,
                          int place, blocks *bits)
{
    real mean[CHANNELS];
#pragma unroll
    for (int dy = 0; dy < DOWN; dy++) {
        real levels[ACROSS][CHANNELS];
#pragma unroll
        for (int dx = 0; dx < ACROSS; dx++) {
            filter(p, in, kept, u + dx * LANES, v, dy, place == ALONE ? ALONE : place + dx,
                   levels[dx]);
            bits->first[dy][dx] = component(p, 0, levels[dx]);
        }
#pragma unroll
        for (int k = 0; k < CHANNELS; k++) {
            const real share = sum_across(levels[0][k], levels[SUB_X][k]) * (1.0f / ACROSS / DOWN);
            mean[k] = dy ? mean[k] + share : share;
        }
    }
    bits->second = COMPONENTS == 3 ? component(p, 1, mean) : 0;
    bits->third = COMPONENTS == 3 ? component(p, 2, mean) : 0;
}

INLINE void make_blocks(const plan *p, const picture *in, const kept_rows *kept, const frame *f,
                        int u, int v)
{
    blocks bits;
    encode_blocks(p, in, kept, u, v, ALONE, &bits);
    write_blocks(f, (p->left & -RUN) + u, (p->top & -DOWN) + v, &bits);
}

#if LANES == 1

INLINE void make_run(const plan *p, const picture *in, const frame *f, int u, int v)
{
    blocks bits[RUN_BLOCKS];
    UNROLL(i, RUN_BLOCKS, encode_blocks(p, in, 0, u + i * ACROSS, v, i * ACROSS, bits + i));
    write_run(f, (p->left & -RUN) + u, (p->top & -DOWN) + v, bits);
}

// The share of one of a row's work items, which are as many as its runs. The blocks that are in no
// whole and aligned run are dealt out in turn, so that their narrow accesses coalesce.
INLINE void make_share(const plan *p, const picture *in, const frame *f, int item, int items, int v)
{
    const int left = p->left & (RUN - 1), right = p->right - (p->left & -RUN);
    const int y = (p->top & -DOWN) + v, begin = left ? RUN : 0;
    bool wide = RUN_BLOCKS > 1 && y >= p->top && y + DOWN <= p->bottom && has_aligned_runs(f);
#if UNSCALED
    wide = wide && starts_run(in, in->words[p->x.start + left] - left);
#endif
    const int in_runs = wide ? GREATER((right & -RUN) - begin, 0) : 0;
    if (item * RUN < in_runs)
        make_run(p, in, f, begin + item * RUN, v);
#pragma unroll 1
    for (int u = (left & -ACROSS) + item * ACROSS; u < right - in_runs; u += items * ACROSS)
        make_blocks(p, in, 0, f, u < begin ? u : u + in_runs, v);
}

#endif

// On a GPU, a work item has one run. On a CPU it has a band of rows, which it takes in strips.
#if LANES == 16  // Or Intel's compiler spends a second on vectorising it across work items too.
__attribute__((vec_type_hint(float16), reqd_work_group_size(1, 1, 1)))
#endif
kernel void to_frame(global const plan *restrict table, VIEW(tensor), int image, FRAME_PARAMETERS)
{
    const plan copy = *table, *p = &copy;  // Which the compiler can see that no store changes.
    OPEN_VIEW(tensor);
    const picture in = {address(tensor, image, 0, 0, 0), tensor.strides,
                        (global const int *)table, (global const float *)table};
    const frame f = FRAME(p->left, p->top, p->right, p->bottom);
    const int columns = p->right - (p->left & -RUN), rows = p->bottom - (p->top & -DOWN);
#if LANES == 1
    const int item = work_id(0), items = (columns + RUN - 1) / RUN, v = work_id(1) * DOWN;
    if (item < items && v < rows)
        make_share(p, &in, &f, item, items, v);
#else
    const int total = (rows + SUB_Y) >> SUB_Y, bands = get_global_size(0);
    const int top = (long)total * get_global_id(0) / bands * DOWN;
    const int bottom = (long)total * (get_global_id(0) + 1) / bands * DOWN;
    real lines[KEEPS ? KEPT_FLOATS / LANES : 1];
    kept_rows kept;
    kept.lines = lines;
    for (int begin = 0; begin < columns; begin += p->strip) {
        const int end = LESSER(begin + p->strip, p->x.length);
        kept.begin = begin;
        for (int line = 0; KEEPS && line < p->kept; line++)
            kept.rows[line] = -1;
        for (int v = top; v < bottom; v += DOWN) {
            if (KEEPS)
                keep_rows(p, &in, v, end, &kept);
            for (int u = begin; u < end; u += LANES * ACROSS)
                make_blocks(p, &in, &kept, &f, u, v);
        }
    }
#endif
}
