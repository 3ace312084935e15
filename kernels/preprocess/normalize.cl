// Normalising groups of elements by two percentiles, or by their mean and deviation.
//
// A small group takes one work item. A large one is cut into parts, each of which takes a work
// group. Its percentiles come from a radix selection: each pass counts the next digit of the keys
// whose earlier digits are those of a wanted key.
//
// WORKERS  the work items of a part
// DIGIT    the bits of a digit

#include "preprocess/statistics.cl"

// The keys of one rank and of the next, by bisection. Each step also finds the keys that are
// nearest to the pivot, so there are about as many steps as the count has bits.
INLINE void bisect(const walk *w, uint rank, key *found)
{
    key low = 0, high = LAST_KEY, next = LAST_KEY;
    uint up_to_high = 0;
    while (low < high) {
        const key pivot = low + (high - low) / 2;
        key below = 0, above = LAST_KEY;
        uint fewer = 0;
        FOR_EACH_RUN(w) IN_RUN(w,
            const bool under = is_ranked(k) & k <= pivot;
            const key lower = under ? k : 0;
            const key higher = is_ranked(k) & k > pivot ? k : LAST_KEY;
            fewer += under;
            below = GREATER(lower, below);
            above = LESSER(higher, above);
        )
        if (fewer > rank) {
            high = below;
            next = above;
            up_to_high = fewer;
            low = fewer == rank + 1 ? below : low;
        } else {
            low = above;
        }
    }
    found[0] = high;
    found[1] = up_to_high == rank + 1 ? next : high;
}

// Without `percentiles`, it takes the mean and the deviation.
kernel void normalize_small(OUTPUT(out), GROUPS, long groups, int percentiles, long2 quantiles,
                            float missing)
{
    const uint group = work_id(0);
    if (group >= groups)
        return;
    const walk w = WALK(group, 0, count, 1);
    const survey all = survey_of(&w);
    scaling s = first_scaling(all);
    if (percentiles) {
        key keys[4];
        bisect(&w, position_of(quantiles.x, all).rank, keys);
        bisect(&w, position_of(quantiles.y, all).rank, keys + 2);
        s = stretched(keys, quantiles, all);
    } else {
        centre(&s, sums_of(&w, s), all);
        standardise(&s, sums_of(&w, s), all);
    }
    write_scaled(&w, FIRST(uchar, out) + offset_of(group, kept_shape, kept_to), s, missing);
}

// What is known about a large group. It has at most _STATE_BYTES, of normalize.py.
typedef struct {
    survey all;
    scaling scale;
    // The digits so far of the four wanted keys, and their ranks among the keys with those digits.
    key keys[4];
    uint ranks[4];
} state;

// Each group is cut into `parts`, which have `size` elements each.
#define PARTS GROUPS, int parts, int size
#define OPEN_PART                                                                           \
    const uint part = get_global_id(0) / WORKERS, worker = get_global_id(0) % WORKERS;      \
    const uint group = part / parts, begin = part % parts * size;                           \
    const walk w = WALK(group, begin + worker, LESSER(begin + size, (uint)count), WORKERS)

// The first worker gets the whole work group's `value`.
#define COMBINE(type, value, both)                                     \
    local type shared[WORKERS];                                        \
    for (int others = WORKERS / 2; others; others /= 2) {              \
        if (worker >= others && worker < 2 * others)                   \
            shared[worker] = value;                                    \
        barrier(CLK_LOCAL_MEM_FENCE);                                  \
        if (worker < others)                                           \
            value = both(value, shared[worker + others]);              \
    }

kernel void survey_parts(global survey *surveys, PARTS)
{
    OPEN_PART;
    survey found = survey_of(&w);
    COMBINE(survey, found, both_surveys)
    if (!worker)
        surveys[part] = found;
}

// For the kernels that take a work item for each group.
#define STATES global state *states, int groups, int parts
#define OPEN_STATE                 \
    const long group = work_id(0); \
    if (group >= groups)           \
        return;                    \
    global state *s = states + group

kernel void begin_groups(STATES, global const survey *surveys, long2 quantiles)
{
    OPEN_STATE;
    survey all = NO_SURVEY;
    for (int part = 0; part < parts; part++)
        all = both_surveys(all, surveys[group * parts + part]);
    s->all = all;
    s->scale = first_scaling(all);
    for (int n = 0; n < 4; n++) {
        const position at = position_of(n < 2 ? quantiles.x : quantiles.y, all);
        s->keys[n] = 0;
        s->ranks[n] = at.rank + (n % 2 && at.past);
    }
}

kernel void sum_parts(global sums *totals, global const state *states, PARTS)
{
    OPEN_PART;
    sums found = sums_of(&w, states[group].scale);
    COMBINE(sums, found, both_sums)
    if (!worker)
        totals[part] = found;
}

kernel void apply_sums(STATES, global const sums *totals, int last)
{
    OPEN_STATE;
    scaling scale = {s->scale.origin, s->scale.unit, 0, 1};
    sums total = {0, 0}, lost = {0, 0};
    for (int part = 0; part < parts; part++)
        add_sums(&total, totals[group * parts + part], &lost);
    if (last)
        standardise(&scale, total, s->all);
    else
        centre(&scale, total, s->all);
    s->scale = scale;
}

#define BINS (1 << DIGIT)

// Wanted keys whose digits are the same so far share the histogram of the first of them. So the
// first pass has one histogram, and the others have four. The digit starts at bit `shift`.
kernel void count_digits(global uint *counts, global const state *states, PARTS, int shift,
                         int bins)
{
    OPEN_PART;
    counts += (long)part * bins;
#if WORKERS == 1
    global uint *histograms = counts;
#define COUNT(bin) histograms[bin]++
#else
    local uint histograms[4 * BINS];
#define COUNT(bin) atomic_inc(histograms + (bin))
#endif
    for (int bin = worker; bin < bins; bin += WORKERS)
        histograms[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (bins == BINS) {
        FOR_EACH_RUN(&w) IN_RUN(&w, if (is_ranked(k)) COUNT(k >> (8 * BYTES - DIGIT));)
    } else {
        global const key *keys = states[group].keys;
        const key a = keys[0], b = keys[1], c = keys[2], d = keys[3];
        FOR_EACH_RUN(&w) IN_RUN(&w,
            const key known = k >> shift >> DIGIT;
            if (is_ranked(k) & (known == a | known == b | known == c | known == d))
                COUNT((known == a ? 0 : known == b ? 1 : known == c ? 2 : 3) * BINS
                      + (uint)(k >> shift) % BINS);
        )
    }
#if WORKERS > 1
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int bin = worker; bin < bins; bin += WORKERS)
        counts[bin] = histograms[bin];
#endif
}

// Adds the histograms of a group's parts to those of its first. A work item has one bin.
kernel void merge_counts(global uint *counts, int parts, int bins)
{
    counts += get_global_id(0) / bins * parts * bins + get_global_id(0) % bins;
    uint total = 0;
    for (int part = 0; part < parts; part++)
        total += counts[(long)part * bins];
    *counts = total;
}

kernel void choose_digits(STATES, global const uint *counts, int shift, int bins, long2 quantiles)
{
    OPEN_STATE;
    counts += group * parts * bins;
    for (int n = 3; n >= 0; n--) {  // Backwards, so that the earlier keys are still as they were.
        int first = 0;
        while (s->keys[first] != s->keys[n])
            first++;
        global const uint *histogram = counts + first * BINS;
        uint rank = s->ranks[n], digit = 0;
        while (digit < BINS - 1 && rank >= histogram[digit])
            rank -= histogram[digit++];
        s->keys[n] = s->keys[n] << DIGIT | digit;
        s->ranks[n] = rank;
    }
    if (!shift) {
        const key keys[4] = {s->keys[0], s->keys[1], s->keys[2], s->keys[3]};
        s->scale = stretched(keys, quantiles, s->all);
    }
}

kernel void write_parts(OUTPUT(out), global const state *states, PARTS, float missing)
{
    OPEN_PART;
    out_offset += offset_of(group, kept_shape, kept_to);
    write_scaled(&w, FIRST(uchar, out), states[group].scale, missing);
}
