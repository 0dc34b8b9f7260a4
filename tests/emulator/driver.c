/* A stand-in for libcuda with two cards. It is as unkind as the real one may be: queued work waits for a
 * synchronization, new memory is not zero, each warp runs as far ahead of the others as it can, and so
 * does each node of a graph. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include "emulator.h"

enum { CARDS = 2, WARP = 32 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

typedef struct Work {
    struct Work *next;
    const Kernel *kernel; /* or NULL, for a copy */
    uint64_t target, source, size, parameters[128];
    uint32_t grid[3], threads, shared;
} Work;

typedef struct Node {
    struct Node *previous, **after;
    size_t count;
    int launches;
    Work work;
} Node;

typedef struct { Node *last; int launches, owners; } Graph;

typedef struct { int card; Work *first, *last; } Context;
typedef struct { Context *context; const Kernel *kernel; uint32_t most_shared; } Function;

static Context contexts[CARDS] = {{0}, {1}};
static __thread Context *current, *pushed;

static Work *queue(void) {
    Work *work = calloc(1, sizeof *work);
    *(current->last ? &current->last->next : &current->first) = work;
    return current->last = work;
}

/* ldmatrix.x4. Rows of one matrix that share banks would be read one after another, so that fails too. */
static void load_matrices(Block *block, Thread *lanes, int transposed) {
    for (int matrix = 0; matrix < 4; matrix++) {
        uint16_t *rows[8], banks = 0;
        for (int row = 0; row < 8; row++) {
            rows[row] = (uint16_t *)(block->shared + lanes[8 * matrix + row].offered[0]);
            banks |= 1 << lanes[8 * matrix + row].offered[0] / 16 % 8;
        }
        if (banks != 0xFF) FAIL("a bank conflict in ldmatrix");
        for (int lane = 0; lane < WARP; lane++) {
            int group = lane / 4, at = lane % 4 * 2;
            lanes[lane].received[matrix] = transposed ? rows[at][group] | (uint32_t)rows[at + 1][group] << 16
                                                      : rows[group][at] | (uint32_t)rows[group][at + 1] << 16;
        }
    }
}

/* mma.m16n8k16, by the PTX manual's formulas. A lane offers four words of A, two of B and four sums. */
static void multiply(Thread *lanes) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 12; i++) {
            float value = as_float(lanes[lane].offered[i / 2] >> 16 * (i & 1) << 16);
            int group = lane / 4, at = lane % 4 * 2 + (i & 1);
            if (i < 8) a[group + 8 * (i >> 1 & 1)][at + 8 * (i >= 4)] = value;
            else b[at + 8 * (i >= 10)][group] = value;
        }
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++) {
            float sum = as_float(lanes[lane].offered[6 + i]);
            for (int k = 0; k < 16; k++) sum += a[lane / 4 + 8 * (i >= 2)][k] * b[k][lane % 4 * 2 + (i & 1)];
            lanes[lane].received[i] = as_bits(sum);
        }
}

static void store_matrices(Block *block, Thread *lanes) {
    for (int lane = 0; lane < WARP; lane++)
        for (int matrix = 0; matrix < 4; matrix++)
            ((uint32_t *)(block->shared + lanes[8 * matrix + lane / 4].offered[0]))[lane % 4] = lanes[lane].offered[1 + matrix];
}

static void exchange(Thread *lanes, int state) {
    int32_t result = lanes->offered[0];
    for (int lane = 0; lane < WARP; lane++) {
        int32_t own = lanes[lane].offered[0];
        if ((state == AT_MIN && own < result) || (state == AT_MAX && own > result)) result = own;
    }
    for (int lane = 0; lane < WARP; lane++)
        lanes[lane].received[0] = state == AT_SHUFFLE ? lanes[lane ^ lanes[lane].offered[1]].offered[0] : result;
}

/* Runs a warp to its end or until it must wait for other warps, and says which. */
static int run_warp(const Kernel *kernel, Block *block, Thread *lanes) {
    for (;;) {
        int is_polling = 0;
        for (Thread *lane = lanes; lane < lanes + WARP; lane++) {
            if (lane->state >= POLLING) lane->state = kernel->run(block, lane);
            is_polling |= lane->state == POLLING;
        }
        if (is_polling) return POLLING;
        int state = lanes->state;
        for (Thread *lane = lanes; lane < lanes + WARP; lane++) {
            if (lane->state != state || (state != DONE && lane->resume != lanes->resume))
                FAIL("the lanes of a warp wait in different places");
            if (state != DONE) lane->state = RUNNING;
        }
        if (state == DONE || state == AT_BARRIER) return state;
        if (state == AT_MMA) multiply(lanes);
        else if (state == AT_MATRICES || state == AT_TRANSPOSED) load_matrices(block, lanes, state == AT_TRANSPOSED);
        else if (state == AT_STORED_MATRICES) store_matrices(block, lanes);
        else exchange(lanes, state);
    }
}

static void run_block(const Kernel *kernel, Block *block, Thread *threads, int warps, int backwards) {
    int states[WARP];
    for (int waiting = warps; waiting;) {
        for (int warp = 0; warp < warps; warp++) states[warp] = RUNNING;
        for (int polling = 1; polling;) {
            uint32_t arrivals = block->arrivals;
            polling = waiting = 0;
            for (int turn = 0; turn < warps; turn++) {
                int warp = backwards ? warps - 1 - turn : turn;
                if (states[warp] >= POLLING) states[warp] = run_warp(kernel, block, threads + WARP * warp);
                polling += states[warp] == POLLING;
                waiting += states[warp] == AT_BARRIER;
            }
            if (polling && block->arrivals == arrivals) FAIL("warps wait for a phase that never ends");
        }
        if (waiting % warps) FAIL("some warps ended while others wait at a barrier");
    }
}

static void run_kernel(const Work *work) {
    static Block block;
    static Thread threads[1024];
    const Kernel *kernel = work->kernel;
    uint64_t *registers = calloc((size_t)kernel->registers * work->threads, 8);
    int warps = work->threads / WARP, backwards = 0;
    block.shared_bytes = kernel->static_shared_bytes + work->shared;
    block.tag = TAG(current->card);
    memcpy(block.nctaid, work->grid, sizeof block.nctaid);
    memcpy(block.parameters, work->parameters, sizeof block.parameters);
    for (uint64_t at = 0; at < (uint64_t)work->grid[0] * work->grid[1] * work->grid[2]; at++, backwards ^= 1) {
        block.ctaid[0] = at % work->grid[0];
        block.ctaid[1] = at / work->grid[0] % work->grid[1];
        block.ctaid[2] = at / work->grid[0] / work->grid[1];
        memset(block.shared, 0xFF, block.shared_bytes);
        for (uint32_t tid = 0; tid < work->threads; tid++)
            threads[tid] = (Thread){.tid = tid, .state = RUNNING, .registers = registers + (size_t)tid * kernel->registers};
        run_block(kernel, &block, threads, warps, backwards);
    }
    free(registers);
}

int cuCtxSynchronize(void) {
    if (!current) return INVALID_CONTEXT;
    for (Work *work; (work = current->first); free(work)) {
        current->first = work->next;
        if (work->kernel) run_kernel(work);
        else memcpy(UNTAGGED(work->target), UNTAGGED(work->source), work->size);
    }
    current->last = NULL;
    return 0;
}

typedef struct { Function *function; uint32_t grid[3], block[3], shared; void **parameters, **extra; } Call;

static int prepare(Work *work, const Call *call) {
    const Kernel *kernel = call->function->kernel;
    uint32_t x = call->grid[0], y = call->grid[1], z = call->grid[2], threads = call->block[0];
    if (call->function->context != current) return INVALID_CONTEXT;
    if (!x || !y || !z || y > 65535 || z > 65535 || threads > kernel->threads) return INVALID_VALUE;
    if (call->block[1] * call->block[2] != 1 || call->extra) return INVALID_VALUE;
    if (call->shared > call->function->most_shared) return INVALID_VALUE;
    *work = (Work){.kernel = kernel, .shared = call->shared, .grid = {x, y, z}, .threads = threads};
    for (int at = 0; at < kernel->parameters; at++)
        memcpy(work->parameters + at, call->parameters[at], kernel->parameter_sizes[at]);
    return 0;
}

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned height,
                   unsigned depth, unsigned shared, void *stream, void **parameters, void **extra) {
    return prepare(queue(), &(Call){function, {x, y, z}, {threads, height, depth}, shared, parameters, extra});
}

static Work *add_node(Node **node, Graph *graph, Node **after, size_t count) {
    *(*node = malloc(sizeof **node)) = (Node){graph->last, malloc(count * sizeof *after), count};
    memcpy((*node)->after, after, count * sizeof *after);
    return &(graph->last = *node)->work;
}

int cuGraphAddKernelNode(Node **node, Graph *graph, Node **after, size_t count, const Call *call) {
    return prepare(add_node(node, graph, after, count), call);
}

int cuGraphAddMemcpyNode(Node **node, Graph *graph, Node **after, size_t count, const uint64_t *copy, Context *context) {
    enum { SOURCE = 6, TARGET = 17, WIDTH = 22 }; /* words of a CUDA_MEMCPY3D */
    *add_node(node, graph, after, count) = (Work){.target = copy[TARGET], .source = copy[SOURCE], .size = copy[WIDTH]};
    return copy[WIDTH] >> 31 ? INVALID_VALUE : 0;
}

static void queue_node(Node *node, int launches) {
    if (node->launches == launches) return;
    node->launches = launches;
    for (size_t at = 0; at < node->count; at++) queue_node(node->after[at], launches);
    *queue() = node->work;
}

int cuGraphLaunch(Graph *graph, void *stream) {
    if (!current) return INVALID_CONTEXT;
    graph->launches++;
    for (Node *node = graph->last; node; node = node->previous) queue_node(node, graph->launches);
    return 0;
}

int cuGraphDestroy(Graph *graph) {
    if (--graph->owners) return 0;
    for (Node *node; (node = graph->last); free(node->after), free(node)) graph->last = node->previous;
    free(graph);
    return 0;
}

int cuGraphCreate(Graph **graph, unsigned flags) { *(*graph = malloc(sizeof **graph)) = (Graph){.owners = 1}; return 0; }
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags) { (*executable = graph)->owners++; return 0; }
int cuGraphExecDestroy(Graph *graph) { return cuGraphDestroy(graph); }

int cuMemcpyAsync(uint64_t target, uint64_t source, size_t size, void *stream) {
    if (!current) return INVALID_CONTEXT;
    *queue() = (Work){.target = target, .source = source, .size = size};
    return 0;
}

int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    if (!current) return INVALID_CONTEXT;
    if (posix_memalign(address, 256, size)) return OUT_OF_MEMORY;
    memset(*address, 0xFF, size);
    return 0;
}

int cuMemAlloc(uint64_t *address, size_t size) {
    int status = cuMemHostAlloc((void **)address, size, 0);
    if (!status) *address |= TAG(current->card);
    return status;
}

/* The machine code is only looked at. What runs is the translation of the same PTX. */
int cuModuleLoadData(Context **module, const char *image) {
    *module = current;
    return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : 0;
}

int cuModuleGetFunction(Function **function, Context *module, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.so", getenv("EMULATED_KERNELS"), name);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return NOT_FOUND;
    *(*function = malloc(sizeof **function)) = (Function){module, dlsym(library, "kernel"), 48 * 1024};
    return 0;
}

static int is_hopper(void) { return getenv("EMULATED_HOPPER") != NULL; }

/* Below Hopper, the limit is that of an RTX card. */
int cuFuncSetAttribute(Function *function, int attribute, int value) {
    enum { MOST_DYNAMIC_SHARED = 8 };
    function->most_shared = value;
    return attribute == MOST_DYNAMIC_SHARED && value <= (is_hopper() ? 227 : 99) * 1024 ? 0 : INVALID_VALUE;
}

int cuTensorMapEncodeTiled(TensorMap *map, int type, uint32_t rank, uint64_t address, uint64_t *sizes, uint64_t *pitches,
                           uint32_t *box, uint32_t *steps, int interleave, int swizzle, int promotion, int fill) {
    enum { FLOAT32 = 7, SWIZZLE_128 = 3 };
    *map = (TensorMap){address, sizes[0], sizes[1], pitches[0], type == FLOAT32 ? 4 : 2, box[1]};
    if (rank != 2 || swizzle != SWIZZLE_128 || box[0] * map->element != 128 || box[1] > 256) return INVALID_VALUE;
    return (address | pitches[0]) % 16 || pitches[0] < sizes[0] * map->element ? INVALID_VALUE : 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int card) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
    *value = attribute == MULTIPROCESSORS ? 4 : attribute == MAJOR ? 8 + is_hopper() : 0;
    return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13050; return 0; }
int cuDeviceGetCount(int *count) { *count = CARDS; return 0; }
int cuDeviceGet(int *card, int number) { *card = number; return 0; }
int cuDeviceGetName(char *name, int size, int card) { snprintf(name, size, "emulator"); return 0; }
int cuDeviceGetUuid(char *uuid, int card) { memset(uuid, card + CARDS * is_hopper(), 16); return 0; }
int cuDevicePrimaryCtxRetain(Context **context, int card) { *context = contexts + card; return 0; }
int cuCtxSetCurrent(Context *context) { current = context; return 0; }
int cuCtxPushCurrent(Context *context) { pushed = current; current = context; return 0; }
int cuCtxPopCurrent(Context **context) { *context = current; current = pushed; return 0; }
int cuMemGetInfo(size_t *available, size_t *total) { *available = *total = 8ull << 30; return 0; }
int cuMemsetD8(uint64_t address, unsigned char value, size_t size) { memset(UNTAGGED(address), value, size); return 0; }
int cuMemFree(uint64_t address) { free(UNTAGGED(address)); return 0; }
int cuMemFreeHost(void *address) { free(address); return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return 0;
}
