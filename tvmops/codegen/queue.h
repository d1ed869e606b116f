// What generated C needs to work out formulas, and to queue CUDA kernels on a stream.
#pragma once
#include <stdint.h>

typedef union {
  int64_t i;
  double f;
} Word;

// The operations of runtime/formulas.py that C lacks. None may trap: a `select` drops some results.
#define DEFINE_OPERATIONS(T, suffix)                                               \
  static inline T div_##suffix(T a, T b) { return !b ? 0 : b == -1 ? -a : a / b; } \
  static inline T mod_##suffix(T a, T b) { return a - b * div_##suffix(a, b); }    \
  static inline T min_##suffix(T a, T b) { return b < a ? b : a; }                 \
  static inline T max_##suffix(T a, T b) { return b > a ? b : a; }
DEFINE_OPERATIONS(int64_t, int64_t)
DEFINE_OPERATIONS(__int128, __int128)
static inline double min_double(double a, double b) { return b < a ? b : a; }
static inline double max_double(double a, double b) { return b > a ? b : a; }
static inline int64_t power_of_two(int64_t n) {
  return n > 1 ? 2ull << (63 - __builtin_clzll(n - 1)) : 1;
}

typedef struct {
  // cuLaunchKernel, or what stands in for it.
  int (*launch)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** parameters, void** extra);
  void* const* kernels;  // In the order of their first steps.
  int64_t shared_limit;
  void* stream;
  int64_t workspace;
} Queue;

typedef struct {
  int64_t workspace_bytes, shared_bytes;
} Needs;

// Queues a variant's kernels, and returns the driver's status. Given `needs`, it only fills that.
typedef int Launcher(const Word* arguments, const Queue* queue, Needs* needs);

static int queue_step(const Queue* queue, Needs* needs, int kernel, int64_t blocks, int64_t threads,
                      int64_t shared_bytes, int wanted, int count, Word* words) {
  enum { INVALID_VALUE = 1 };
  if (needs) needs->shared_bytes = max_int64_t(needs->shared_bytes, shared_bytes);
  if (needs || !wanted) return 0;
  if (blocks > INT32_MAX) return INVALID_VALUE;
  void* parameters[count + 1];
  for (int n = 0; n < count; ++n) parameters[n] = words + n;
  return queue->launch(queue->kernels[kernel], blocks, 1, 1, threads, 1, 1, shared_bytes,
                       queue->stream, parameters, 0);
}
