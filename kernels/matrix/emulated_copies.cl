// Asynchronous copies from global to local memory, in plain OpenCL C.
//
// A real copy may land at any time between its start and the wait for it. This one fills its target
// with NaN at the start, and lands only at that wait. So it fails if it starts too early, and also
// if the wait is too weak.

#if ASYNC

#define MOST_COPIES (STAGES * (INPUT_LOADS + WEIGHT_LOADS))

// A work item's copies that are under way, in a ring.
typedef struct {
    uint4 chunk[MOST_COPIES];
    int to[MOST_COPIES], group[MOST_COPIES];
    int started, landed, groups;
} copies;

INLINE void start_copy(copies *own, local uint4 *stages, int to, global const half *from, int count)
{
    const int place = own->started++ % MOST_COPIES;
    own->chunk[place] = gather_chunk(from, 1, count);
    own->to[place] = to;
    own->group[place] = own->groups;
    stages[to] = ~0u;
}

// Lands all but the copies of the last `pending` groups.
INLINE void await_copies(copies *own, local uint4 *stages, int pending)
{
    for (; own->landed < own->started; own->landed++) {
        const int place = own->landed % MOST_COPIES;
        if (own->group[place] >= own->groups - pending)
            break;
        stages[own->to[place]] = own->chunk[place];
    }
}

#define OPEN_COPIES(own) \
    copies own;          \
    own.started = own.landed = own.groups = 0
#define COMMIT_COPIES(own) own.groups++
#define AWAIT_COPIES(own, stages, pending) await_copies(&own, stages, pending)

#endif
