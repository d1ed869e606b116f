// Calls a handler as XLA would on a GPU, with memory that is the host's.
#include "xla/ffi/api/c_api.h"

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  return args->stream = (void*)77, NULL;
}
static XLA_FFI_Error* get_device(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  return args->device_ordinal = 1, NULL;
}
static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) { return (void*)args->message; }

const char* call(XLA_FFI_Handler* handler, int64_t key, void** data, int read, int count) {
  XLA_FFI_Api api = {.XLA_FFI_Stream_Get = get_stream,
                     .XLA_FFI_DeviceOrdinal_Get = get_device,
                     .XLA_FFI_Error_Create = create_error};
  XLA_FFI_Buffer buffers[count];
  void *each[count], *attribute = &(XLA_FFI_Scalar){XLA_FFI_DataType_S64, &key};
  for (int n = 0; n < count; ++n) buffers[n].data = data[n], each[n] = buffers + n;
  XLA_FFI_CallFrame frame = {.api = &api,
                             .args = {.size = read, .args = each},
                             .rets = {.size = count - read, .rets = each + read},
                             .attrs = {.size = 1, .attrs = &attribute}};
  return (const char*)handler(&frame);
}
