// Runs CUDA C on the CPU: one block at a time, with a fiber for each thread. Fibers switch only
// where they wait for others. Each warp runs as far ahead as the barriers let it.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define TVMOPS_EMULATED
#define TVMOPS_INLINE inline
#define CUDART_INF_F INFINITY
#define CUDART_INF ((double)INFINITY)
#define CUDART_NAN_F NAN
#define CUDART_NAN ((double)NAN)
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define alignas(n) __attribute__((aligned(n)))

using ushort = unsigned short;
inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace emulator {
// These two are in the order of their lists in __init__.py.
enum Fault { NONE, DEADLOCK, MISALIGNED, OUTSIDE_SHARED, RACE, IN_FLIGHT };
enum Order { LAST_FIRST, FIRST_FIRST, MIXED, ORDERS };
constexpr int MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 64 << 10;

struct Barrier { unsigned arrived = 0, round = 0; };
struct Fiber {
  void* resume[5];
  ucontext_t start;
  char* stack;
  Barrier* waits_on;
  unsigned round;
  uint64_t offered[2];
  unsigned shuffles;
  bool started, done;
};
static Fiber fibers[MOST_THREADS];
static Barrier of_block, of_warp[MOST_THREADS / WARP];
static void* scheduler[5];
static void (*kernel)(void**);
static void** parameters;
static uint32_t epoch;  // Rises at each barrier of a block, and between blocks.
static Fault fault;

static void reserve_shared(unsigned bytes), poison_shared(), land_copies(unsigned later);

// swapcontext makes a system call each time, so it only starts a fiber.
[[noreturn]] __attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }

[[noreturn]] static void fail(Fault why) {
  fault = why;
  jump(scheduler);
}

// The last thread to come calls `then`, before any goes on.
__attribute__((noinline)) static void wait(Barrier& barrier, unsigned count, void (*then)()) {
  Fiber& self = fibers[threadIdx.x];
  self.waits_on = &barrier, self.round = barrier.round;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round, then();
  if (!__builtin_setjmp(self.resume)) jump(scheduler);
}

static void wait_for_warp(void (*then)() = [] {}) { wait(of_warp[threadIdx.x / WARP], WARP, then); }

static void begin() {
  kernel(parameters);
  land_copies(-1);
  fibers[threadIdx.x].done = true;
  jump(scheduler);
}

__attribute__((noinline)) static void resume(Fiber& fiber) {
  if (__builtin_setjmp(scheduler)) return;
  if (fiber.started) jump(fiber.resume);
  fiber.started = true;
  if (!fiber.stack) fiber.stack = (char*)malloc(STACK_BYTES), getcontext(&fiber.start);
  fiber.start.uc_stack = {fiber.stack, 0, STACK_BYTES};
  makecontext(&fiber.start, begin, 0);
  setcontext(&fiber.start);
}

// Returns the i-th of `count`, which for MIXED is a power of two.
static unsigned nth(unsigned i, unsigned count, Order order) {
  return order == LAST_FIRST ? count - 1 - i : order == MIXED ? (13 * i + epoch) % count : i;
}

static bool run_warp(unsigned warp, Order order) {
  bool ran = false;
  for (unsigned i = 0; i < WARP && !fault; ++i) {
    Fiber& fiber = fibers[threadIdx.x = warp * WARP + nth(i, WARP, order)];
    if (fiber.done || (fiber.waits_on && fiber.waits_on->round == fiber.round)) continue;
    resume(fiber), ran = true;
  }
  return ran;
}

static void run_block(Order order) {
  poison_shared(), ++epoch, of_block = {};
  for (Barrier& barrier : of_warp) barrier = {};
  for (unsigned i = 0; i < blockDim.x; ++i)
    fibers[i].started = fibers[i].done = false, fibers[i].waits_on = nullptr, fibers[i].shuffles = 0;
  for (uint32_t before = 0; before != epoch && !fault;) {
    before = epoch;
    for (unsigned i = 0, warps = blockDim.x / WARP; i < warps && before == epoch; ++i)
      for (unsigned warp = nth(i, warps, order); before == epoch && run_warp(warp, order);) {}
  }
  for (unsigned i = 0; i < blockDim.x && !fault; ++i) fault = fibers[i].done ? NONE : DEADLOCK;
}

template <class... P, size_t... I>
void call(void (*function)(P...), void** values, std::index_sequence<I...>) {
  function(*(P*)values[I]...);
}
template <class... P> void call(void (*function)(P...), void** values) {
  call(function, values, std::index_sequence_for<P...>());
}
}  // namespace emulator

// Parameters are passed as to cuLaunchKernel: a pointer to each.
#define TVMOPS_ENTRY(name) \
  extern "C" void name##_entry(void** values) { emulator::call(name, values); }

// Each block takes the next order of threads.
extern "C" int emulator_launch(void (*entry)(void**), unsigned blocks, unsigned threads,
                               unsigned shared_bytes, void** values, unsigned order) {
  using namespace emulator;
  kernel = entry, parameters = values, fault = NONE, blockDim.x = threads;
  reserve_shared(shared_bytes);
  for (unsigned i = 0; i < blocks && !fault; ++i) {
    blockIdx.x = order == MIXED ? blocks - 1 - i : i;
    run_block(Order((order + i) % ORDERS));
  }
  return fault;
}

static bool __syncthreads_or(bool test) {
  using namespace emulator;
  static bool some, answer;
  if (!of_block.arrived) some = false;
  some |= test;
  wait(of_block, blockDim.x, [] { answer = some, ++epoch; });
  return answer;
}
inline void __syncthreads() { __syncthreads_or(false); }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  using namespace emulator;
  // Two slots in turn: no lane can be two shuffles ahead of another.
  unsigned slot = fibers[threadIdx.x].shuffles++ % 2;
  memcpy(&fibers[threadIdx.x].offered[slot], &value, sizeof(T));
  wait_for_warp();
  memcpy(&value, &fibers[threadIdx.x / WARP * WARP + lane % WARP].offered[slot], sizeof(T));
  return value;
}
template <class T> T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  return __shfl_sync(lanes, value, threadIdx.x ^ mask);
}
