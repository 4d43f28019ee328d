// Runs a kernel: clusters one after another, each thread on a fiber of its own. A warp runs as far as it can before the
// next one starts, so a missing __syncthreads gives a wrong answer. One launch at a time.
#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

Coordinates threadIdx, blockIdx, blockDim, gridDim;
unsigned char* emulator_dynamic_shared;

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, MOST_RANKS = 8, MOST_COPIES = 4096, MOST_POLLS = 10000;
constexpr size_t STACK_BYTES = 256 << 10, SHARED_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;
enum Fault { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };  // the driver's numbers
enum State { READY, AT_EXCHANGE, AT_BARRIER, AT_CLUSTER_BARRIER, POLLING, FINISHED };

struct Copy { void* to; const void* from; unsigned bytes; };
struct Fiber {
  jmp_buf place;
  char* stack;
  bool started;
  State state;
  unsigned mask, copy_count;
  Copy copies[MOST_COPIES];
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
      if (fiber.state == AT_BARRIER || fiber.state == POLLING) at_barrier |= 1u << lane;
    }
    if (!awaited) return at_barrier;
    if (awaited & at_barrier) fail(LAUNCH_FAILED, "a warp split between a shuffle and __syncthreads");
  }
}

// Runs a block until each thread has finished or waits for the cluster, and tells whether any waits.
bool run_block() {
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned first = 0; first < blockDim.x; first += WARP) waiting |= run_warp(first);
    State released = AT_BARRIER;
    for (unsigned thread = 0; thread < blockDim.x; ++thread)
      if (fibers[thread].state == POLLING) released = POLLING;
    for (unsigned thread = 0; thread < blockDim.x; ++thread)
      if (fibers[thread].state == released) fibers[thread].state = READY;
  }
  bool waits = false;
  for (unsigned thread = 0; thread < blockDim.x; ++thread)
    if (fibers[thread].state == AT_CLUSTER_BARRIER) fibers[thread].state = READY, waits = true;
  return waits;
}

void run_cluster(unsigned first_block, unsigned blocks, unsigned shared_bytes) {
  for (unsigned rank = 0; rank < blocks; ++rank) {
    memset(shared_by_rank[rank], 0xff, shared_bytes);  // NaN in every float type
    for (Fiber* fiber = fibers_by_rank[rank]; fiber < fibers_by_rank[rank] + blockDim.x; ++fiber)
      fiber->state = READY, fiber->copy_count = 0;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned rank = 0; rank < blocks; ++rank) {
      blockIdx.x = first_block + rank, fibers = fibers_by_rank[rank], emulator_dynamic_shared = shared_by_rank[rank];
      if (run_block()) waiting = true;
      else if (blocks > 1) memset(emulator_dynamic_shared, 0xff, shared_bytes);  // it is gone with its block
    }
  }
}

}  // namespace

extern "C" {

// Returns a CUresult.
int emulator_launch(void (*entry)(void**), void** arguments, unsigned grid, unsigned block, unsigned shared_bytes,
                    unsigned cluster) {
  static char* shared_ends[MOST_RANKS];
  static const stack_t signal_stack = {guarded(STACK_BYTES), 0, STACK_BYTES};
  kernel = entry, kernel_arguments = arguments;
  gridDim = {grid, 1, 1}, blockDim = {block, 1, 1};
  for (unsigned rank = 0; rank < cluster; ++rank) {
    if (!shared_ends[rank]) {
      shared_ends[rank] = guarded(SHARED_BYTES) + SHARED_BYTES;
      fibers_by_rank[rank] = (Fiber*)guarded(MOST_THREADS * sizeof(Fiber));
    }
    shared_by_rank[rank] = (unsigned char*)shared_ends[rank] - (shared_bytes + 15) / 16 * 16;
  }

  stack_t earlier_stack;
  struct sigaction action = {};
  action.sa_handler = on_signal, action.sa_flags = SA_ONSTACK;
  sigaltstack(&signal_stack, &earlier_stack);
  for (int number : SIGNALS) sigaction(number, &action, &earlier_actions[number]);
  const int fault = sigsetjmp(launch_place, 1);
  launching = !fault;
  if (fault) {
    for (unsigned rank = 0; rank < cluster; ++rank)
      for (unsigned thread = 0; thread < block; ++thread) fibers_by_rank[rank][thread].started = false;
  } else {
    for (unsigned first = 0; first < grid; first += cluster) run_cluster(first, cluster, shared_bytes);
  }
  launching = false;
  for (int number : SIGNALS) sigaction(number, &earlier_actions[number], 0);
  sigaltstack(&earlier_stack, 0);
  return fault;
}

void emulator_sync_block() { pause_as(AT_BARRIER); }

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
  if (fiber.copy_count == MOST_COPIES) fail(LAUNCH_FAILED, "more copies in flight than the emulator holds");
  fiber.copies[fiber.copy_count++] = {to, from, bytes};
}

void emulator_finish_copies() {
  Fiber& fiber = fibers[threadIdx.x];
  for (Copy* copy = fiber.copies; fiber.copy_count; ++copy, --fiber.copy_count)
    memcpy(memset(copy->to, 0, 16), copy->from, copy->bytes);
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
