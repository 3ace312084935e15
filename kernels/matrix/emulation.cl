// What the emulations of the units' instructions have in common.

#define EXCHANGE local uint exchange[EMULATED ? 8 * GROUP : 1]

#if EMULATED

// Each emulated instruction has two barriers. Unrolled, they would take a driver long to compile.
#define EACH_FRAGMENT(i, n) _Pragma("unroll 1") for (int i = 0; i < (n); i++)

// Shows a lane's registers to the other lanes, until the next call.
INLINE void publish(uint8 words, local uint *exchange)
{
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore8(words, get_local_id(0), exchange);
    barrier(CLK_LOCAL_MEM_FENCE);
}

// The registers that a lane of this wave has published, as words and as halves.
#define WORDS_OF(lane) (exchange + 8 * (get_local_id(0) - LANE + (lane)))
#define HALVES_OF(lane) ((local const half *)WORDS_OF(lane))

INLINE float16 halves_in(uint8 words) { return vload_half16(0, (const half *)&words); }
INLINE float dot_8(float8 a, float8 b) { return dot(a.lo, b.lo) + dot(a.hi, b.hi); }
INLINE float dot_16(float16 a, float16 b) { return dot_8(a.lo, b.lo) + dot_8(a.hi, b.hi); }

#else
#define EACH_FRAGMENT EACH
#endif

#if EMULATED && ASYNC

// A real copy may land at any time between its start and the wait for it. This one fills its target
// with NaN at the start, and lands only at that wait. So it fails if it starts too early, and also
// if the wait is too weak.

#define MOST_COPIES (STAGES * 8)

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
