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

enum { SHARED_BYTES = 49 * 1024, COPIES = 16 };
enum { DONE, AT_BARRIER, AT_SHUFFLE, AT_MATRICES, AT_TRANSPOSED, AT_MMA };

typedef struct {
    uint32_t ctaid[3], nctaid[3], threads;
    uint64_t tag, parameters[128];
    char shared[SHARED_BYTES];
} Block;

typedef struct { char *target, *source; uint32_t size, group; } Copy;

typedef struct {
    uint32_t tid, resume, offered[10], received[4], groups, started, finished;
    uint64_t *registers;
    Copy copies[COPIES];
} Thread;

typedef struct {
    int registers, threads, parameters, parameter_sizes[128];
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

static inline char *in_shared(Block *block, uint64_t address, int size, int limit) {
    if (address > (uint64_t)(limit - size) || address % size) FAIL("bad shared address %lx", address);
    return block->shared + address;
}

static inline uint32_t to_bf16(float x) {
    return isnan(x) ? 0x7FFF : (as_bits(x) + 0x7FFF + (as_bits(x) >> 16 & 1)) >> 16;
}

/* A copy lands as late as it may, and spoils its target as early as it may. */
static inline void start_copy(Thread *thread, char *target, char *source, uint32_t size) {
    if (thread->started - thread->finished == COPIES) FAIL("too many copies are under way");
    thread->copies[thread->started++ % COPIES] = (Copy){memset(target, 0xFF, 16), source, size, thread->groups};
}

static inline void finish_copies(Thread *thread, uint32_t groups_left) {
    for (; thread->finished < thread->started; thread->finished++) {
        Copy *copy = thread->copies + thread->finished % COPIES;
        if (copy->group + groups_left >= thread->groups) return;
        memcpy(memset(copy->target, 0, 16), copy->source, copy->size);
    }
}
