// Frame to tensor in one pass: each result reads its own taps straight from the frame.
//
// TAPS_X   the taps along a row if they are few, so that their loop unrolls; otherwise 0
// WINDOWS  as for gather()

INLINE colour resample(TAKE_FRAME, global const plan *p, axis x, axis y, int u, int v)
{
    const integer columns = load_lanes(starts(p, x) + u);
    // The columns run backwards in a mirrored frame.
    const int first = LESSER(starts(p, x)[u], starts(p, x)[u + LANES - 1]);
    const int top = starts(p, y)[v];

    colour sum = BLACK;
    for (int j = 0; j < y.count; j++) {
        colour row = BLACK;
#if TAPS_X == 1
        row = read_pixels(GIVE_FRAME(f), columns, top + j, first, WINDOWS);
#else
#if TAPS_X
#pragma unroll
#endif
        for (int i = 0; i < (TAPS_X ? TAPS_X : x.count); i++)
            row = add_weighted(row, read_pixels(GIVE_FRAME(f), columns + i, top + j, first, WINDOWS),
                               load_lanes(weights(p, x) + i * x.length + u));
#endif
        sum = add_weighted(sum, row, (real)weights(p, y)[j * y.length + v]);
    }
    return sum;
}

#if LANES == 1

// For GPUs: a work item a pixel of the tensor, so that writes coalesce.
kernel void preprocess(PLAN_PARAMETERS)
{
    OPEN_PLAN(f, c);
    int u, v;
    if (find_result(&c, &u, &v))
        write_results(&c, u, v, finish(&f, &c, resample(GIVE_FRAME(&f), p, p->x, p->y, u, v)));
}

#else

// For CPUs: a work item a band of rows, 16 pixels at a time.
kernel void preprocess(PLAN_PARAMETERS)
{
    OPEN_PLAN(f, c);
    const axis x = p->x, y = p->y;
    for (int v = band(count_v(&c), 0), last = band(count_v(&c), 1); v < last; v++)
        for (int u = 0; u < count_u(&c); u += LANES)
            write_results(&c, u, v, finish(&f, &c, resample(&f, p, x, y, u, v)));
    write_padding(&c);
}

#endif
