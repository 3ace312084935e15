// What a kernel may ask of a GPU's matrix unit. The operands are half, and the sums are float.
//
// A *stage* is local memory that holds STEP rows of a product, in chunks of 16 bytes: the inputs of
// some pixels, or the weights of some columns. A wave loads *fragments* from stages, and multiplies
// them. Each lane then has eight of the sums.
//
// EMULATED  whether plain OpenCL C stands in for the unit's instructions
// ASYNC     whether the unit copies to local memory by itself, without registers
//
// A unit's file provides:
//
// WAVE, UNIT_PIXELS, UNIT_COLUMNS  the lanes that work together, and the size of their product
// load_inputs, load_weights        which fetch a fragment that is UNIT_DEPTH rows deep
// load_transposed                  which fetches weights that are staged as inputs are
// multiply_add                     which adds the product of two fragments to a lane's sums
// pixel_of, column_of              which outputs those sums are
// BY_COLUMN                        whether a stage has its weights by column, as it has its pixels
// UNIT_KERNEL                      any attribute that a kernel needs
// start_copy, OPEN_, COMMIT_ and AWAIT_COPIES, if it offers ASYNC

#include "ops/outputs.cl"

#define STEP 32
#define UNIT_DEPTH 16
#define CHUNKS (STEP / 8)

// A row's chunks are permuted, so that a chunk of eight neighbouring rows covers all 32 banks.
#define SWIZZLED(row, chunk, width) \
    ((row) * (width) + ((chunk) ^ (row) / GREATER(8 / (width), 1) % LESSER(width, 8)))
#define INPUT_CHUNK(pixel, chunk) SWIZZLED(pixel, chunk, CHUNKS)
#define WEIGHT_CHUNK(k, chunk, columns) SWIZZLED(k, chunk, (columns) / 8)

#define LANE ((uint)get_local_id(0) % WAVE)
// The parameters with which a unit's functions load a fragment. A stage of weights has `columns`.
#define INPUT_PLACE local const uint4 *stage, int pixel, int k, local uint *exchange
#define WEIGHT_PLACE local const uint4 *stage, int columns, int k, int column, local uint *exchange

#define EIGHT(type, of) (type)(of(0), of(1), of(2), of(3), of(4), of(5), of(6), of(7))

// A chunk of `count` halves at any address, which lie `stride` apart, and then zeros.
INLINE uint4 gather_chunk(global const half *from, int stride, int count)
{
    uint lanes[8];
    EACH(k, 8) lanes[k] = k < count ? ((global const ushort *)from)[k * stride] : 0;
    return (uint4)(lanes[0], lanes[2], lanes[4], lanes[6])
           | (uint4)(lanes[1], lanes[3], lanes[5], lanes[7]) << 16;
}

// For each of the eight columns of two rows' chunks, a word with both of its halves.
INLINE uint8 interleaved(uint4 upper, uint4 lower)
{
    uint8 pairs;
    pairs.even = upper & 0xffff | lower << 16;
    pairs.odd = upper >> 16 | lower & 0xffff0000;
    return pairs;
}

// All the rows of a fragment, for one pixel.
INLINE uint8 rows_of(local const uint4 *stage, uint pixel, int k)
{
    return (uint8)(stage[INPUT_CHUNK(pixel, k / 8)], stage[INPUT_CHUNK(pixel, k / 8 + 1)]);
}

#include "matrix/emulation.cl"

#if NVIDIA
#include "matrix/nvidia.cl"
#elif RDNA3
#include "matrix/rdna3.cl"
#elif RDNA4
#include "matrix/rdna4.cl"
#elif ARC
#include "matrix/arc.cl"
#elif XE2
#include "matrix/xe2.cl"
#endif

#ifndef UNIT_KERNEL
#define UNIT_KERNEL
#endif
#define MATRIX_KERNEL kernel UNIT_KERNEL __attribute__((reqd_work_group_size(GROUP, 1, 1)))

// A work item stages the weights of this many neighbouring rows together.
#define TOGETHER (BY_COLUMN ? 2 : 1)

// Stores one chunk of each of those rows, from row `k` on.
INLINE void store_weights(local uint4 *stage, int columns, uint k, uint chunk, const uint4 *rows)
{
#if BY_COLUMN
    uint pairs[8];
    vstore8(interleaved(rows[0], rows[1]), 0, pairs);
    EACH(n, 8) ((local uint *)(stage + INPUT_CHUNK(8 * chunk + n, k / 8)))[k % 8 / 2] = pairs[n];
#else
    stage[WEIGHT_CHUNK(k, chunk, columns)] = rows[0];
#endif
}

INLINE float sum_of(float8 sums, int e)
{
    const float4 four = e < 4 ? sums.lo : sums.hi;
    return e % 4 == 0 ? four.x : e % 4 == 1 ? four.y : e % 4 == 2 ? four.z : four.w;
}
