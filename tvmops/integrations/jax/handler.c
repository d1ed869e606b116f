// XLA calls this for every kernel. Its one attribute names a plan, which ffi.py has added.
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "xla/ffi/api/c_api.h"

// A result of this size is freshly mapped, and faulting in small pages takes longer than a kernel.
enum { FRESH_BYTES = 32 << 20, HUGE_PAGE = 2 << 20 };

typedef struct Plan {
  int64_t key;
  int64_t (*run)(void* kernel, const void* arguments, int threads, void* parallel);
  void* kernel;
  int64_t count;
  const int64_t* arguments;
  const struct {
    int64_t place, bytes;
  }* buffers;  // Which argument each of XLA's is, and its size.
  const char* fault;
  struct Plan* next;
} Plan;

static _Atomic(Plan*) plans;
int threads;
void* parallel;

void add_plan(Plan* plan) {
  plan->next = plans;
  while (!atomic_compare_exchange_weak(&plans, &plan->next, plan)) continue;
}

static XLA_FFI_Error* failure(XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code, const char* message) {
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, code};
  return frame->api->XLA_FFI_Error_Create(&error);
}

XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* asked = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    asked->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    return NULL;
  }
  const Plan* plan = plans;
  while (plan && plan->key != *(int64_t*)((XLA_FFI_Scalar*)frame->attrs.attrs[0])->value) plan = plan->next;
  if (!plan)
    return failure(frame, XLA_FFI_Error_Code_NOT_FOUND, "tvmops: a call runs only in the process that traced it.");
  int64_t arguments[plan->count];
  memcpy(arguments, plan->arguments, sizeof arguments);
  for (int64_t n = 0, read = frame->args.size; n < read + frame->rets.size; ++n) {
    const XLA_FFI_Buffer* buffer = n < read ? frame->args.args[n] : frame->rets.rets[n - read];
    int64_t bytes = plan->buffers[n].bytes, start = (int64_t)buffer->data;
    if (bytes) arguments[plan->buffers[n].place] = start;
    if (n >= read && bytes >= FRESH_BYTES)
      madvise((void*)(start + (-start & (HUGE_PAGE - 1))), bytes - HUGE_PAGE, MADV_HUGEPAGE);
  }
  int64_t status = plan->run(plan->kernel, arguments, threads, parallel);
  if (status < 0)
    return failure(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "tvmops: there is not enough memory for a kernel's working space.");
  return status ? failure(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, plan->fault) : NULL;
}
