// Calls entries on seeded tensors, most of them valid. Each has exactly the memory that it
// describes.
#include <assert.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "ops.h"

int __tvm_ffi_rms_norm(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);

static uint64_t state = 1;
static int64_t below(int64_t n) { return ((state = state * 6364136223846793005u + 1) >> 33) % n; }
static bool rarely(void) { return !below(60); }
static int64_t extreme(void) {
  const int64_t numbers[] = {-1, INT64_MIN, INT64_MAX, 1ll << 62, -(1ll << 61)};
  return numbers[below(5)];
}

typedef struct {
  DLTensor tensor;
  char *memory, *before;
  size_t bytes;
} Owned;
static Owned owned[16];
static int used;
static const DLDataType F32 = {kDLFloat, 32, 1}, I64 = {kDLInt, 64, 1}, I8 = {kDLInt, 8, 1};
static const DLDataType FLAG = {kDLBool, 8, 1};

static void spoil(DLTensor* t) {
  switch (below(8)) {
    case 0:
      t->data = NULL;
      break;
    case 1:
      t->ndim = below(2) ? -1 : 65 + below(1 << 20);
      break;
    case 2:
      if (t->ndim) t->shape[below(t->ndim)] = extreme();
      break;
    case 3:
      if (t->ndim) free(t->shape), t->shape = NULL;
      break;
    case 4:
      t->dtype.lanes = below(2) * 4;
      break;
    case 5:
      t->dtype.code = 7 + below(200);
      break;
    case 6:
      t->device = (DLDevice){below(2) ? kDLCUDA : kDLOpenCL, extreme()};
      break;
    default:
      if (t->strides && t->ndim) t->strides[below(t->ndim)] = 1ll << 62;
  }
}

static DLTensor* tensor(DLDataType type, int rank, const int64_t* wanted) {
  if (rarely()) return NULL;
  if (rarely()) type = (DLDataType){below(3), 8 << below(4), 1};
  int ndim = rarely() ? below(5) : rank;
  bool strided = !below(8);
  int64_t *shape = malloc(ndim * 8), *strides = strided || below(2) ? malloc(ndim * 8) : NULL;
  int64_t dense = 1, low = 0, high = 0;
  for (int axis = ndim; axis--; dense *= shape[axis]) {
    shape[axis] = axis >= rank || rarely() ? below(5) : wanted[axis];
    int64_t stride = strided && below(2) ? dense * (below(5) - 2) : dense;
    if (strides) strides[axis] = stride;
    *(stride < 0 ? &low : &high) += stride * (shape[axis] - 1);
  }
  int size = type.bits / 8;
  Owned* own = owned + used++;
  own->bytes = dense ? (high - low + 1) * size : 0;
  own->memory = calloc(own->bytes, 1), own->before = malloc(own->bytes);
  for (size_t at = 0; at < own->bytes; at += size) {
    int64_t index = below(300) ? below(2) : extreme();
    float number = below(9) / 8.0;
    if (type.code == kDLFloat && size == 4)
      memcpy(own->memory + at, &number, 4);
    else
      memcpy(own->memory + at, &index, size);
  }
  memcpy(own->before, own->memory, own->bytes);
  own->tensor =
      (DLTensor){own->memory, {kDLCPU}, ndim, type, shape, strides, dense ? -low * size : 0};
  if (rarely()) spoil(&own->tensor);
  return &own->tensor;
}
#define MAYBE(given) (below(3) ? (given) : NULL)

static int through_ffi(DLTensor* x, DLTensor* gain, DLTensor* y) {
  TVMFFIAny given[] = {{kTVMFFIDLTensorPtr},
                       {kTVMFFIDLTensorPtr},
                       {kTVMFFIFloat},
                       {kTVMFFIDLTensorPtr}},
            result;
  given[0].v_ptr = x, given[1].v_ptr = gain, given[3].v_ptr = y;
  if (!below(8)) given[below(4)] = (TVMFFIAny){below(80)};
  return __tvm_ffi_rms_norm(NULL, given, rarely() ? below(4) : 4, &result);
}

static int call(int which) {
  int rank = 1 + below(3), last = rank - 1;
  int64_t s[3] = {below(6), below(5), below(40)}, two[2] = {below(20), s[last]}, out[3];
  memcpy(out, s, sizeof s), out[last] = two[0];
#define X tensor(F32, rank, s)
#define ROWS(type) tensor(type, last, s)
#define COLUMNS tensor(F32, 1, s + last)
  double number = rarely() ? __builtin_nan("") : below(4) / 4.0, cap = 2;
  int64_t axis = rarely() ? extreme() : below(4) ? -1 : below(rank);
  const char* how = rarely() ? MAYBE("") : below(2) ? "none" : "mean";
  bool reduced = how && *how == 'm';
  switch (which) {
    case 0:
      return tvmops_rms_norm(X, COLUMNS, number, X);
    case 1:
      return tvmops_rms_norm_grad(X, COLUMNS, number, MAYBE(X), MAYBE(X), MAYBE(COLUMNS));
    case 2:
      return through_ffi(X, COLUMNS, X);
    case 3:
      return tvmops_softmax_with_cross_entropy(X, below(3) ? ROWS(I64) : X, MAYBE(COLUMNS),
                                               MAYBE(COLUMNS), number, -100, how, axis, 0,
                                               MAYBE(&cap), tensor(F32, reduced ? 0 : last, s));
    case 4:
      return tvmops_softmax_with_cross_entropy_grad(
          X, ROWS(I64), MAYBE(COLUMNS), NULL, number, 1, how, axis, 0.5, MAYBE(&cap),
          MAYBE(tensor(F32, reduced ? 0 : last, s)), X, NULL);
    case 5:
      return tvmops_picked(X, ROWS(below(2) ? I64 : I8), ROWS(F32));
    case 6:
      return tvmops_picked_grad(X, ROWS(I64), MAYBE(ROWS(F32)), X);
    case 7:
      return tvmops_prelu_grad(
          X, below(2) ? COLUMNS : tensor(F32, rank, (int64_t[]){s[0], 1, s[2]}), MAYBE(X), X, NULL);
    case 8:
      return tvmops_add_and_sum(X, X, ROWS(FLAG), X, ROWS(F32), tensor(I8, rank, s));
    case 9:
      return tvmops_linear_gelu_grad(X, tensor(F32, 2, two), tensor(F32, 1, two),
                                     MAYBE(tensor(F32, rank, out)), MAYBE(X),
                                     MAYBE(tensor(F32, 2, two)), NULL);
    default:
      return tvmops_pooled(tensor(F32, 2, (int64_t[]){4, 2 * s[2]}), below(4) ? 2 : extreme(),
                           tensor(F32, 2, (int64_t[]){4, s[2]}));
  }
}

int main(int count, char** words) {
  enum { ENTRIES = 11 };
  int passed[ENTRIES] = {0}, calls = atoi(words[1]);
  for (int n = 0; n < calls * ENTRIES; ++n) {
    int status = call(n % ENTRIES);
    passed[n % ENTRIES] += !status;
    assert(!status || strstr(tvmops_last_error(), ": "));
    while (used) {
      Owned* own = owned + --used;
      assert(!status || !memcmp(own->before, own->memory, own->bytes));
      free(own->memory), free(own->before), free(own->tensor.shape), free(own->tensor.strides);
    }
  }
  for (int n = 0; n < ENTRIES; ++n) printf("%d\n", passed[n]);
}
