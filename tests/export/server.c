// Uses two exports as a server would: from many threads, after a fork, and for a long time.
#include <assert.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ops.h"
#include "other.h"

enum { ROWS = 300, COLUMNS = 1000, THREADS = 6 };
static float x[ROWS * COLUMNS], gain[COLUMNS], expected[ROWS * COLUMNS];

static DLTensor floats(float* data, int ndim, int64_t* shape) {
  return (DLTensor){data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape};
}

static int gradient(int64_t rows, int64_t gains, float* to) {
  int64_t shape[] = {rows, COLUMNS};
  DLTensor in = floats(x, 2, shape), g = floats(gain, 1, &gains), out = floats(to, 2, shape);
  return tvmops_rms_norm_grad(&in, &g, 1e-6, NULL, &out, NULL);
}

static void* serve(void* number) {
  char own[32];
  float* found = malloc(sizeof expected);
  snprintf(own, sizeof own, "(%d,)", (int)(intptr_t)number);
  for (int turn = 0; turn < 20; ++turn) {
    assert(gradient(ROWS, (intptr_t)number, found) == TVMOPS_INVALID_ARGUMENT);
    assert(!gradient(ROWS, COLUMNS, found) && !memcmp(found, expected, sizeof expected));
    assert(strstr(tvmops_last_error(), own));
  }
  free(found);
  return NULL;
}

// Its residual comes from the heap. Every third call fails in the kernel.
static size_t heap_after(int calls) {
  int64_t shape[] = {100, 2}, weights[] = {30, 2}, places[100] = {2};
  DLTensor in = floats(x, 2, shape), w = floats(x, 2, weights), bias = floats(x, 1, weights);
  DLTensor d_bias = floats(expected, 1, weights), out = floats(expected, 1, shape);
  DLTensor picks = {places, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape};
  for (int n = 0; n < calls; ++n)
    assert(n % 3 ? !tvmops_linear_gelu_grad(&in, &w, &bias, NULL, NULL, NULL, &d_bias)
                 : tvmops_picked(&in, &picks, &out));
  struct mallinfo heap = mallinfo();
  return heap.uordblks + heap.hblkhd;
}

int main(void) {
  alarm(120);
  for (int n = 0; n < ROWS * COLUMNS; ++n) x[n] = gain[n % COLUMNS] = n % 17 - 8;
  tvmops_set_num_threads(1);
  assert(!gradient(ROWS, COLUMNS, expected));
  tvmops_set_num_threads(3);

  pthread_t threads[THREADS];
  for (intptr_t n = 0; n < THREADS; ++n)
    assert(!pthread_create(threads + n, NULL, serve, (void*)n));
  for (int n = 0, status; n < 3; ++n) {
    serve(NULL);
    if (!fork()) alarm(60), serve(NULL), _exit(0);
    assert(wait(&status) > 0 && !status);
  }
  for (int n = 0; n < THREADS; ++n) pthread_join(threads[n], NULL);

  assert(tvmops_scale(NULL, 1, 0, NULL) && strstr(tvmops_last_error(), "scale: x is missing"));
  assert(tvmops_softmax(NULL, 0, NULL) && strstr(tvmops_last_error(), "softmax: x is missing"));
  size_t before = heap_after(100);
  assert(heap_after(100000) == before);
  puts("served");
}
