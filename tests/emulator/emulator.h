/* Shared by the stand-in driver and the translated kernels. */
#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) (fprintf(stderr, "emulator: " __VA_ARGS__), fputc('\n', stderr), abort())

/* A card's addresses carry its number in their top byte, so the host and other cards cannot use them. */
#define TAG(card) ((uint64_t)((card) + 1) << 56)
#define UNTAGGED(address) ((char *)((address) & (TAG(0) - 1)))

enum { SHARED_BYTES = 230 * 1024, COPIES = 128 };
enum { DONE, AT_BARRIER, AT_SHUFFLE, AT_MATRICES, AT_TRANSPOSED, AT_MMA, AT_BROADCAST, AT_MIN, AT_MAX,
       AT_STORED_MATRICES, AT_WARP_BARRIER, POLLING, RUNNING };

typedef struct {
    uint32_t ctaid[3], nctaid[3], threads, shared_bytes, arrivals;
    uint64_t tag, parameters[128];
    char shared[SHARED_BYTES];
} Block;

typedef struct { char *target, *source; uint32_t size, filled, group; } Copy;

typedef struct {
    uint32_t tid, state, resume, offered[10], received[4], groups, started, finished;
    uint64_t *registers;
    Copy copies[COPIES];
} Thread;

typedef struct {
    int registers, threads, static_shared_bytes, parameters, parameter_sizes[128];
    int (*run)(Block *, Thread *); /* until the thread ends or must wait */
} Kernel;

static inline float as_float(uint64_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline uint32_t as_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

static inline float fma_down(float a, float b, float c) {
    fesetround(FE_DOWNWARD);
    volatile float first = a, result = fmaf(first, b, c);
    fesetround(FE_TONEAREST);
    return result;
}

static inline uint64_t low_bits(unsigned count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

static inline uint64_t insert_bits(uint64_t field, uint64_t into, unsigned at, unsigned count) {
    return (into & ~(low_bits(count) << at)) | (field & low_bits(count)) << at;
}

/* Each nibble of `choice` names one of the eight bytes, and its top bit asks for that byte's sign instead. */
static inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choice) {
    uint32_t result = 0;
    for (int at = 0; at < 4; at++, choice >>= 4) {
        uint8_t byte = ((uint64_t)high << 32 | low) >> 8 * (choice & 7);
        result |= (uint32_t)(choice & 8 ? (byte >> 7) * 255 : byte) << 8 * at;
    }
    return result;
}

static inline char *in_global(Block *block, uint64_t address, int size) {
    if ((address & ~(TAG(0) - 1)) != block->tag || address % size) FAIL("bad global address %lx", address);
    return UNTAGGED(address);
}

static inline char *in_shared(Block *block, uint32_t address, int size) {
    if ((uint64_t)address + size > block->shared_bytes || address % size) FAIL("bad shared address %x", address);
    return block->shared + address;
}

static inline uint32_t to_bf16(float x) {
    return isnan(x) ? 0x7FFF : (as_bits(x) + 0x7FFF + (as_bits(x) >> 16 & 1)) >> 16;
}

static inline float from_f16(uint16_t bits) { _Float16 x; memcpy(&x, &bits, 2); return x; }
static inline uint32_t to_f16(float x) { _Float16 half = x; uint16_t bits; memcpy(&bits, &half, 2); return bits; }

/* A copy lands as late as it may, and spoils its target as early as it may. */
static inline void start_copy(Thread *thread, char *target, char *source, uint32_t size, uint32_t filled) {
    if (size > filled) FAIL("a copy reads more than it writes");
    if (thread->started - thread->finished == COPIES) FAIL("too many copies are under way");
    thread->copies[thread->started++ % COPIES] = (Copy){memset(target, 0xFF, filled), source, size, filled, thread->groups};
}

static inline void finish_copies(Thread *thread, uint32_t groups_left) {
    for (; thread->finished < thread->started; thread->finished++) {
        Copy *copy = thread->copies + thread->finished % COPIES;
        if (copy->group + groups_left >= thread->groups) return;
        memcpy(memset(copy->target, 0, copy->filled), copy->source, copy->size);
    }
}

/* Hopper's barriers, copy engine and wgmma, by the PTX manual. All their work is done at once. */

typedef struct { uint8_t phase, expected, pending; int32_t bytes; } Barrier;
typedef struct { uint64_t address, columns, rows, pitch, element, box_rows; } TensorMap;

static inline void update_barrier(Block *block, uint32_t address, int arrivals, int bytes) {
    Barrier *barrier = (Barrier *)in_shared(block, address, 8);
    block->arrivals++;
    barrier->pending -= arrivals;
    barrier->bytes += bytes;
    if (!barrier->pending && !barrier->bytes) *barrier = (Barrier){!barrier->phase, barrier->expected, barrier->expected};
}

static inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

/* Gives the bytes of the box. */
static inline int move_box(Block *block, uint32_t shared, uint64_t map_address, int left, int top, int is_load) {
    TensorMap *map = (TensorMap *)in_global(block, map_address, 128);
    if (shared % 1024) FAIL("a box does not begin where the swizzle does");
    for (int row = 0; row < map->box_rows; row++)
        for (int column = 0; column < 128 / map->element; column++) {
            char *inner = in_shared(block, swizzled(shared + 128 * row + map->element * column), map->element);
            uint64_t outer = map->address + (top + row) * map->pitch + (left + column) * map->element;
            if (top + row >= map->rows || left + column >= map->columns) {
                if (is_load) memset(inner, 0, map->element);
            } else if (is_load) memcpy(inner, in_global(block, outer, map->element), map->element);
            else memcpy(in_global(block, outer, map->element), inner, map->element);
        }
    return 128 * map->box_rows;
}

static inline float operand_of_wgmma(Block *block, uint64_t descriptor, int is_transposed, int across, int deep) {
    uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
    uint32_t stride = (descriptor >> 32 & 0x3FFF) << 4;
    if (descriptor >> 62 != 1) FAIL("only the 128-byte swizzle is emulated");
    uint32_t offset = is_transposed ? across / 64 * leading + across % 64 * 2 + deep / 8 * stride + deep % 8 * 128
                                    : across / 8 * stride + across % 8 * 128 + deep * 2;
    return as_float((uint32_t)*(uint16_t *)in_shared(block, swizzled(start + offset), 2) << 16);
}

/* What a wgmma adds to a thread's sum number `at`. */
static __attribute__((noinline, unused)) float term_of_wgmma(Block *block, uint32_t tid, int at, uint64_t a, uint64_t b,
                                                             int transpose_a, int transpose_b) {
    int row = tid / 32 % 4 * 16 + tid % 32 / 4 + 8 * (at >> 1 & 1), column = at / 4 * 8 + tid % 4 * 2 + (at & 1);
    float sum = 0;
    for (int k = 0; k < 16; k++)
        sum += operand_of_wgmma(block, a, transpose_a, row, k) * operand_of_wgmma(block, b, transpose_b, column, k);
    return sum;
}
