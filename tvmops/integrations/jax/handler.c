// XLA calls this for every kernel. Its one attribute names a plan, which handler.py has added.
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "queue.h"
#include "xla/ffi/api/c_api.h"

// A result of this size is freshly mapped, and faulting in small pages takes longer than a kernel.
enum { FRESH_BYTES = 32 << 20, HUGE_PAGE = 2 << 20 };

typedef struct Plan {
  int64_t key, count;
  const Word* arguments;
  const struct {
    int64_t place, bytes;
  }* buffers;  // Which argument each of XLA's is, and its size. On CUDA the last is the workspace.
  const char* fault;
  int64_t (*run)(void* kernel, const void* arguments, int threads, void* parallel);
  void* kernel;
  int64_t gpu_count;
  const struct {
    Launcher* launcher;
    Queue queue;
  }* gpus;
  struct Plan* next;
} Plan;

static _Atomic(Plan*) plans;
int threads;
void* parallel;

void add_plan(Plan* plan) {
  plan->next = plans;
  while (!atomic_compare_exchange_weak(&plans, &plan->next, plan)) continue;
}

#define FAILURE(code, message)                                   \
  frame->api->XLA_FFI_Error_Create(&(XLA_FFI_Error_Create_Args){ \
      XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, XLA_FFI_Error_Code_##code})

// XLA has made the device's primary context current.
static XLA_FFI_Error* on_a_gpu(XLA_FFI_CallFrame* frame, const Plan* plan, const Word* arguments) {
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, frame->ctx};
  XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, NULL,
                                           frame->ctx};
  XLA_FFI_Error* error =
      frame->api->XLA_FFI_Stream_Get(&stream) ?: frame->api->XLA_FFI_DeviceOrdinal_Get(&device);
  if (error) return error;
  if (device.device_ordinal >= plan->gpu_count || !plan->gpus[device.device_ordinal].launcher)
    return FAILURE(NOT_FOUND, "tvmops: the call was not traced for this GPU.");
  Queue queue = plan->gpus[device.device_ordinal].queue;
  queue.stream = stream.stream;
  queue.workspace = (int64_t)((XLA_FFI_Buffer*)frame->rets.rets[frame->rets.size - 1])->data;
  return plan->gpus[device.device_ordinal].launcher(arguments, &queue, NULL)
             ? FAILURE(INTERNAL, plan->fault)
             : NULL;
}

XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* asked = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    asked->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                               XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    return NULL;
  }
  const Plan* plan = plans;
  while (plan && plan->key != *(int64_t*)((XLA_FFI_Scalar*)frame->attrs.attrs[0])->value)
    plan = plan->next;
  if (!plan) return FAILURE(NOT_FOUND, "tvmops: a call runs only in the process that traced it.");
  Word arguments[plan->count];
  memcpy(arguments, plan->arguments, sizeof arguments);
  for (int64_t n = 0, read = frame->args.size; n < read + frame->rets.size - !!plan->gpu_count;
       ++n) {
    const XLA_FFI_Buffer* buffer = n < read ? frame->args.args[n] : frame->rets.rets[n - read];
    int64_t bytes = plan->buffers[n].bytes, start = (int64_t)buffer->data;
    if (bytes) arguments[plan->buffers[n].place].i = start;
    if (n >= read && bytes >= FRESH_BYTES && !plan->gpu_count)
      madvise((void*)(start + (-start & (HUGE_PAGE - 1))), bytes - HUGE_PAGE, MADV_HUGEPAGE);
  }
  if (plan->gpu_count) return on_a_gpu(frame, plan, arguments);
  int64_t status = plan->run(plan->kernel, arguments, threads, parallel);
  if (status < 0)
    return FAILURE(RESOURCE_EXHAUSTED,
                   "tvmops: there is not enough memory for a kernel's working space.");
  return status ? FAILURE(INVALID_ARGUMENT, plan->fault) : NULL;
}
