// Runs a kernel: clusters one after another, each thread on a fiber of its own. A warp runs as far as it can before the
// next one starts, so a missing __syncthreads gives a wrong answer. One launch at a time.
// Where a block yields, another starts or goes on, at random.
#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

Coordinates threadIdx, blockIdx, blockDim, gridDim;
unsigned char* emulator_dynamic_shared;

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, MOST_RANKS = 8, MOST_COPIES = 4096, MOST_POLLS = 10000;
constexpr unsigned NAMED_BARRIERS = 16, MOST_YIELDS = 100000;
constexpr size_t STACK_BYTES = 256 << 10, SHARED_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;
enum Fault { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };  // the driver's numbers
enum State { READY, AT_EXCHANGE, AT_BARRIER, AT_NAMED_BARRIER, AT_CLUSTER_BARRIER, POLLING, YIELDED, FINISHED };

struct Copy { void* to; const void* from; unsigned bytes; };
struct Fiber {
  jmp_buf place;
  char* stack;
  bool started;
  State state;
  unsigned mask, copy_count, barrier, barrier_threads;
  Copy* copies;  // apart, since the scheduler scans every fiber's state
};

Fiber* fibers;  // of the block that runs
Fiber* fibers_by_rank[MOST_RANKS];
unsigned char* shared_by_rank[MOST_RANKS];
Offer offers[2][WARP];  // lanes may make their next offer while others still read the last
unsigned turn;
jmp_buf scheduler_place;
sigjmp_buf launch_place;
void (*kernel)(void**);
void** kernel_arguments;
unsigned most_resident = 3, random_state;  // for blocks that yield

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
struct sigaction earlier_actions[NSIG];
__thread bool launching __attribute__((tls_model("initial-exec")));

char* guarded(size_t size) {
  char* start = (char*)mmap(0, size + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + GUARD_BYTES;
  mprotect(start, size, PROT_READ | PROT_WRITE);
  return start;
}

[[noreturn]] void fail(Fault fault, const char* what, unsigned line = 0) {
  fprintf(stderr, "emulator: %s in block %u, thread %u", what, blockIdx.x, threadIdx.x);
  fprintf(stderr, line ? ", at line %u after the intrinsics\n" : "\n", line);
  siglongjmp(launch_place, fault);
}

void on_signal(int number) {
  if (!launching) sigaction(number, &earlier_actions[number], 0);  // another thread's fault, which now recurs
  else if (number == SIGSEGV || number == SIGBUS) fail(ILLEGAL_ADDRESS, "an access outside any allocation");
  else fail(LAUNCH_FAILED, "a trap or an integer division by zero");
}

void pause_as(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.place)) _longjmp(scheduler_place, 1);
}

void fiber_main() {
  for (;;) {
    kernel(kernel_arguments);
    pause_as(FINISHED);
  }
}

// ucontext only starts a fiber: switching with it would cost a system call each time.
void resume(unsigned thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (_setjmp(scheduler_place)) return;
  if (fiber.started) _longjmp(fiber.place, 1);
  static ucontext_t start;
  if (!fiber.stack) fiber.stack = guarded(STACK_BYTES);
  getcontext(&start);
  start.uc_stack = {fiber.stack, 0, STACK_BYTES};
  makecontext(&start, fiber_main, 0);
  fiber.started = true;
  setcontext(&start);
}

// Runs a warp until each lane has finished or waits for the block, and tells whether any waits.
bool run_warp(unsigned first) {
  const unsigned lanes = blockDim.x - first < WARP ? blockDim.x - first : WARP;
  for (;; turn ^= 1) {
    unsigned awaited = 0, at_barrier = 0;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      Fiber& fiber = fibers[first + lane];
      if (fiber.state == READY || fiber.state == AT_EXCHANGE) resume(first + lane);
      if (fiber.state == AT_EXCHANGE) awaited |= fiber.mask;
      else if (fiber.state != AT_CLUSTER_BARRIER && fiber.state != FINISHED) at_barrier |= 1u << lane;
    }
    if (!awaited) return at_barrier;
    if (awaited & at_barrier) fail(LAUNCH_FAILED, "a warp split between a shuffle and __syncthreads");
  }
}

// Makes the threads that are in this state ready, and tells whether there were any.
bool release(State state) {
  bool any = false;
  for (Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber)
    if (fiber->state == state) fiber->state = READY, any = true;
  return any;
}

// The same for those at a named barrier that all its threads have reached.
bool release_named_barriers(bool& are_others_waiting) {
  unsigned arrived[NAMED_BARRIERS] = {};
  bool any = false;
  for (Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber)
    if (fiber->state == AT_NAMED_BARRIER) ++arrived[fiber->barrier];
  for (Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber) {
    if (fiber->state != AT_NAMED_BARRIER) continue;
    if (arrived[fiber->barrier] == fiber->barrier_threads) fiber->state = READY, any = true;
    else are_others_waiting = true;
  }
  return any;
}

// Runs a block until it yields, or each thread has finished or waits for the cluster. Tells whether it has more to do.
bool run_block() {
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned first = 0; first < blockDim.x; first += WARP) waiting |= run_warp(first);
    bool is_at_named_barrier = false;
    if (!waiting || release(POLLING) || release_named_barriers(is_at_named_barrier)) continue;
    if (release(YIELDED)) return true;
    if (is_at_named_barrier) fail(LAUNCH_FAILED, "a named barrier that cannot complete");
    release(AT_BARRIER);
  }
  return release(AT_CLUSTER_BARRIER);
}

void start_block(unsigned rank, unsigned shared_bytes) {
  static char* shared_ends[MOST_RANKS];
  if (!shared_ends[rank]) {
    shared_ends[rank] = guarded(SHARED_BYTES) + SHARED_BYTES;
    fibers_by_rank[rank] = (Fiber*)guarded(MOST_THREADS * sizeof(Fiber));
  }
  shared_by_rank[rank] = (unsigned char*)shared_ends[rank] - (shared_bytes + 15) / 16 * 16;
  memset(shared_by_rank[rank], 0xff, shared_bytes);  // NaN in every float type
  for (Fiber* fiber = fibers_by_rank[rank]; fiber < fibers_by_rank[rank] + blockDim.x; ++fiber)
    fiber->state = READY, fiber->copy_count = 0;
}

bool continue_block(unsigned block, unsigned rank) {
  blockIdx.x = block, fibers = fibers_by_rank[rank], emulator_dynamic_shared = shared_by_rank[rank];
  return run_block();
}

// Blocks start in order, up to `most_resident` at a time. Some run far more often than others, and so overtake them.
void run_grid(unsigned shared_bytes) {
  struct { unsigned block, rareness; bool is_running; } slots[MOST_RANKS] = {};
  for (unsigned started = 0, running = 0; running || started < gridDim.x;) {
    const unsigned rank = running ? rand_r(&random_state) % most_resident : 0;
    auto& slot = slots[rank];
    if (slot.is_running) {
      if (rand_r(&random_state) % slot.rareness) continue;
    } else if (started < gridDim.x) {
      slot = {started++, 1u << 2 * (rand_r(&random_state) % 3), true}, ++running;
      start_block(rank, shared_bytes);
    } else continue;
    if (!continue_block(slot.block, rank)) slot.is_running = false, --running;
  }
}

void run_cluster(unsigned first_block, unsigned blocks, unsigned shared_bytes) {
  for (unsigned rank = 0; rank < blocks; ++rank) start_block(rank, shared_bytes);
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned rank = 0; rank < blocks; ++rank) {
      if (continue_block(first_block + rank, rank)) waiting = true;
      else memset(emulator_dynamic_shared, 0xff, shared_bytes);  // it is gone with its block
    }
  }
}

}  // namespace

extern "C" {

// Returns a CUresult.
int emulator_launch(void (*entry)(void**), void** arguments, unsigned grid, unsigned block, unsigned shared_bytes,
                    unsigned cluster) {
  static const stack_t signal_stack = {guarded(STACK_BYTES), 0, STACK_BYTES};
  kernel = entry, kernel_arguments = arguments;
  gridDim = {grid, 1, 1}, blockDim = {block, 1, 1};

  stack_t earlier_stack;
  struct sigaction action = {};
  action.sa_handler = on_signal, action.sa_flags = SA_ONSTACK;
  sigaltstack(&signal_stack, &earlier_stack);
  for (int number : SIGNALS) sigaction(number, &action, &earlier_actions[number]);
  const int fault = sigsetjmp(launch_place, 1);
  launching = !fault;
  if (fault) {
    for (Fiber* own : fibers_by_rank)
      for (unsigned thread = 0; own && thread < block; ++thread) own[thread].started = false;
  } else if (cluster == 1) {
    run_grid(shared_bytes);
  } else {
    for (unsigned first = 0; first < grid; first += cluster) run_cluster(first, cluster, shared_bytes);
  }
  launching = false;
  for (int number : SIGNALS) sigaction(number, &earlier_actions[number], 0);
  sigaltstack(&earlier_stack, 0);
  return fault;
}

void emulator_sync_block() { pause_as(AT_BARRIER); }

void emulator_sync_named(unsigned barrier, unsigned threads) {
  if (!barrier || barrier >= NAMED_BARRIERS || threads % WARP) fail(LAUNCH_FAILED, "an invalid named barrier");
  fibers[threadIdx.x].barrier = barrier, fibers[threadIdx.x].barrier_threads = threads;
  pause_as(AT_NAMED_BARRIER);
}

void emulator_yield_block(int tries) {
  if (tries == MOST_YIELDS) fail(LAUNCH_FAILED, "a wait for other blocks that never ends");
  pause_as(YIELDED);
}

// How many blocks that yield fit on the GPU, up to 8, and the seed of the order in which they run.
void emulator_share_gpu(unsigned blocks, unsigned seed) { most_resident = blocks, random_state = seed; }

void emulator_sync_cluster() { pause_as(AT_CLUSTER_BARRIER); }

unsigned char* emulator_shared_of_block(unsigned rank) { return shared_by_rank[rank]; }

void emulator_poll(int tries) {
  if (tries == MOST_POLLS) fail(LAUNCH_FAILED, "a wait for an mbarrier that never ends");
  pause_as(POLLING);
}

const Offer* emulator_exchange(unsigned mask, const void* mine, unsigned size) {
  Offer* const all = offers[turn];
  memcpy(all + threadIdx.x % WARP, mine, size);
  fibers[threadIdx.x].mask = mask;
  pause_as(AT_EXCHANGE);
  return all;
}

void emulator_start_copy(void* to, const void* from, unsigned bytes) {
  Fiber& fiber = fibers[threadIdx.x];
  if (((uintptr_t)to | (uintptr_t)from) % 16) fail(MISALIGNED_ADDRESS, "a misaligned asynchronous copy");
  if (!fiber.copies) fiber.copies = (Copy*)malloc(MOST_COPIES * sizeof(Copy));
  if (fiber.copy_count == MOST_COPIES) fail(LAUNCH_FAILED, "more copies in flight than the emulator holds");
  fiber.copies[fiber.copy_count++] = {to, from, bytes};
}

void emulator_finish_copies() {
  Fiber& fiber = fibers[threadIdx.x];
  for (Copy* copy = fiber.copies; fiber.copy_count; ++copy, --fiber.copy_count)
    memcpy(memset(copy->to, 0, 16), copy->from, copy->bytes);
}

// Lane 4g + t holds, of A, rows g and g + 8 at depths 2t, 2t + 1 and those plus 8; of B, column g at the same depths;
// and of the sum, rows g and g + 8 in columns 2t and 2t + 1.
void emulator_mma(float* sum, const Offer* lanes, const float* values) {
  const int lane = threadIdx.x % WARP;
  for (int k = 0; k < 16; ++k) {
    uint16_t left[16], right[2][16];
    memcpy(left, lanes + lane / 4 * 4 + k % 8 / 2, sizeof left);
    for (int j = 0; j < 2; ++j) memcpy(right[j], lanes + (lane % 4 * 2 + j) * 4 + k % 8 / 2, sizeof right[j]);
    for (int i = 0; i < 4; ++i)
      sum[i] += values[left[(i / 2 + k / 8 * 2) * 2 + k % 2]] * values[right[i % 2][(4 + k / 8) * 2 + k % 2]];
  }
}

void emulator_wgmma(float* sums, int count, const float (*rows)[32], const unsigned char* origin, unsigned start,
                    bool transposed, unsigned element_bytes, const float* values) {
  for (int i = 0; i < count; ++i) {
    const unsigned line = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    float &upper = sums[i / 2 * 4 + i % 2], &lower = (&upper)[2], totals[] = {upper, lower};
    for (unsigned k = 0; k < 32 / element_bytes; ++k) {
      const unsigned char* term = origin + emulator_operand_address(start, transposed, line, k, element_bytes);
      const float value = values[element_bytes == 1 ? *term : term[0] | term[1] << 8];
      totals[0] += rows[0][k] * value, totals[1] += rows[1][k] * value;
    }
    upper = totals[0], lower = totals[1];
  }
}

float emulator_from_half(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? (1024 + fraction) * 0x1p-25f * (1 << exponent)
                                    : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

unsigned short emulator_to_half(float value) {
  const float size = fabsf(value);
  if (size != size) return 0x7fff;
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  const int bits = size >= 65520 ? 0x7c00 : ((exponent + 14) << 10) + (int)rintf(ldexpf(size, 10 - exponent));
  return bits | (signbit(value) ? 0x8000 : 0);
}

// What -fsanitize=alignment,bounds calls. Each report starts with its place in the source.
struct Place { const char* file; unsigned line; };
void __ubsan_handle_type_mismatch_v1_abort(Place* at) { fail(MISALIGNED_ADDRESS, "a misaligned access", at->line); }
void __ubsan_handle_out_of_bounds_abort(Place* at) { fail(ILLEGAL_ADDRESS, "an index outside an array", at->line); }
}
