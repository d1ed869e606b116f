// Times the loss's exported entries, and a bundle's bare kernel, with no Python in the loop.
#include <time.h>

#include "ops.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}
#define EACH(call)                    \
  double start = now();               \
  for (int n = 0; n < calls; ++n)     \
    if (call) return -1;              \
  return (now() - start) / calls

double kernel(int calls, int64_t (*run)(void*, void*, int, void*), void* entry, void* arguments) {
  EACH(run(entry, arguments, 1, 0));
}

double value(int calls, DLTensor* x, DLTensor* y, DLTensor* loss) {
  EACH(tvmops_softmax_with_cross_entropy(x, y, 0, 0, 0, -100, "mean", -1, 0, 0, loss));
}

double gradient(int calls, DLTensor* x, DLTensor* y, DLTensor* d_x) {
  EACH(tvmops_softmax_with_cross_entropy_grad(x, y, 0, 0, 0, -100, "mean", -1, 0, 0, 0, d_x, 0));
}
