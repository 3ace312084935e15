// The matrix unit of NVIDIA's RTX 20 and later, behind the interface that unit.cl describes.
//
// The lane layouts are those of NVIDIA's PTX ISA, in its sections "Matrix Fragments for
// mma.m16n8k8", "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix". A
// register holds two neighbouring halves of an 8x8 block: lane l has row l / 4, from column
// l % 4 * 2 on. B's blocks are transposed.
//
// CAPABILITY  75 or 80. m16n8k16 and cp.async need 80

#define WAVE 32
#define UNIT_PIXELS 16
#define UNIT_COLUMNS 16
#define BY_COLUMN 0

typedef uint4 input_fragment, weight_fragment;

#if !EMULATED

// A local pointer is an address in the shared space already.
#define SHARED(pointer) ((uint)(ulong)(pointer))

#define LDMATRIX(form, row, a, b, c, d)                                                  \
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(SHARED(row)) : "memory")

INLINE uint4 ldmatrix(local const uint4 *stage, int chunk, bool transposed, local uint *exchange)
{
    uint a, b, c, d;
    if (transposed)
        LDMATRIX(".trans", stage + chunk, a, b, c, d);
    else
        LDMATRIX("", stage + chunk, a, b, c, d);
    return (uint4)(a, b, c, d);
}

INLINE float4 mma_k8(uint2 a, uint b, float4 sum, local uint *exchange)
{
    float p = sum.x, q = sum.y, r = sum.z, s = sum.w;
    __asm__ volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                     : "+f"(p), "+f"(q), "+f"(r), "+f"(s) : "r"(a.x), "r"(a.y), "r"(b));
    return (float4)(p, q, r, s);
}

INLINE float4 mma_k16(uint4 a, uint2 b, float4 sum, local uint *exchange)
{
    float p = sum.x, q = sum.y, r = sum.z, s = sum.w;
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                     : "+f"(p), "+f"(q), "+f"(r), "+f"(s)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(p, q, r, s);
}

#if ASYNC
typedef int copies;

INLINE void start_copy(copies *own, local uint4 *stages, int to, global const half *from, int count)
{
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     : : "r"(SHARED(stages + to)), "l"((ulong)from), "r"(2 * count) : "memory");
}

#define OPEN_COPIES(own) copies own
#define COMMIT_COPIES(own) __asm__ volatile("cp.async.commit_group;" : : : "memory")
#define AWAIT_COPIES(own, stages, pending) \
    __asm__ volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory")
#endif

#else

// Lanes 8i to 8i + 7 name the rows of block i.
INLINE uint4 ldmatrix(local const uint4 *stage, int chunk, bool transposed, local uint *exchange)
{
    publish((uint8)chunk, exchange);
    uint words[4];
    for (int i = 0; i < 4; i++) {
        const int row = LANE / 4, column = LANE % 4 * 2;
#define AT(row, column) ((local const ushort *)(stage + *WORDS_OF(8 * i + row)))[column]
        words[i] = transposed ? upsample(AT(column + 1, row), AT(column, row))
                              : upsample(AT(row, column + 1), AT(row, column));
#undef AT
    }
    return vload4(0, words);
}

// Row `row` of the block that the wave's lanes have published as their register `index`.
INLINE float8 row_of(local const uint *exchange, int index, int row)
{
    local const uint *words = WORDS_OF(4 * row) + index;
    const uint4 bits = (uint4)(words[0], words[8], words[16], words[24]);
    return vload_half8(0, (const half *)&bits);
}

// A lane's part of the product of A's registers `a` and `a + 1` with B's register `b`.
INLINE float4 product_of(local const uint *exchange, int a, int b)
{
    const int row = LANE / 4, column = LANE % 4 * 2;
    const float8 upper = row_of(exchange, a, row), lower = row_of(exchange, a + 1, row);
    const float8 left = row_of(exchange, b, column), right = row_of(exchange, b, column + 1);
    return (float4)(dot_8(upper, left), dot_8(upper, right),
                    dot_8(lower, left), dot_8(lower, right));
}

INLINE float4 mma_k8(uint2 a, uint b, float4 sum, local uint *exchange)
{
    publish((uint8)(a, b, 0, (uint4)0), exchange);
    return sum + product_of(exchange, 0, 2);
}

INLINE float4 mma_k16(uint4 a, uint2 b, float4 sum, local uint *exchange)
{
    publish((uint8)(a, b, 0, 0), exchange);
    return sum + product_of(exchange, 0, 4) + product_of(exchange, 2, 5);
}

#endif

// The blocks are: upper left, lower left, upper right, lower right.
INLINE uint4 load_inputs(INPUT_PLACE)
{
    return ldmatrix(stage, INPUT_CHUNK(pixel + LANE % 16, k / 8 + LANE / 16), false, exchange);
}

INLINE uint4 load_weights(WEIGHT_PLACE)
{
    const int chunk = WEIGHT_CHUNK(k + LANE % 16, column / 8 + LANE / 16, columns);
    return ldmatrix(stage, chunk, true, exchange);
}

INLINE uint4 load_transposed(INPUT_PLACE) { return load_inputs(stage, pixel, k, exchange).xzyw; }

INLINE float4 mma(uint4 a, uint2 b, float4 sum, local uint *exchange)
{
#if CAPABILITY >= 80
    return mma_k16(a, b, sum, exchange);
#else
    return mma_k8(a.hi, b.y, mma_k8(a.lo, b.x, sum, exchange), exchange);
#endif
}

INLINE float8 multiply_add(uint4 a, uint4 b, float8 sums, local uint *exchange)
{
    const float4 left = mma(a, b.lo, sums.lo, exchange);
    return (float8)(left, mma(a, b.hi, sums.hi, exchange));
}

INLINE int pixel_of(int lane, int e) { return lane / 4 + e / 2 % 2 * 8; }
INLINE int column_of(int lane, int e) { return lane % 4 * 2 + e % 2 + e / 4 * 8; }
