// Stands in for libcuda: two devices whose memory is the host's, and a log of every call.
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_CONTEXT = 201, FIRST_CONTEXT = 100 };

int device_count = 2, capability = 90, version = 13000, static_shared = 2048, capture_id, failure;
char failing[64], calls[1 << 16];
void (*on_load)(const void* image);
void (*on_launch)(const char* name, unsigned blocks, unsigned threads, unsigned shared, void** words);

static intptr_t stack[16];
static int depth, capture_mode;

// Logs a line: the function, the device whose context is current or -1, and the details.
static int record(const char* name, const char* format, ...) {
  char details[256];
  va_list values;
  va_start(values, format);
  vsnprintf(details, sizeof details, format, values);
  va_end(values);
  size_t used = strlen(calls);
  int device = depth ? stack[depth - 1] - FIRST_CONTEXT : -1;
  snprintf(calls + used, sizeof calls - used, "%s %d %s\n", name, device, details);
  return strcmp(name, failing) ? 0 : failure;
}
#define CALL(...) \
  for (int status = record(__func__, __VA_ARGS__); status;) return status
#define IN_CONTEXT(...) \
  CALL(__VA_ARGS__);    \
  if (!depth) return INVALID_CONTEXT

int context_depth(void) { return depth; }
int current_capture_mode(void) { return capture_mode; }

int cuInit(unsigned flags) { CALL("%u", flags); return device_count ? 0 : 100; }
int cuGetErrorString(int error, const char** text) {
  *text = error == 100 ? "no CUDA-capable device is detected" : error == 999 ? NULL : "mock fault";
  return !*text;
}
int cuDeviceGetCount(int* count) { CALL(""); *count = device_count; return 0; }
int cuDeviceGet(int* device, int ordinal) { CALL(""); *device = ordinal; return ordinal < device_count ? 0 : 101; }
int cuDeviceGetName(char* name, int size, int device) {
  CALL("");
  snprintf(name, size, "Mock GPU %d", device);
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  CALL("%d %d", attribute, device);
  *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : 227 << 10;
  return attribute != 75 && attribute != 76 && attribute != 97;
}
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  CALL("%d", device);
  *context = FIRST_CONTEXT + device;
  return 0;
}
int cuCtxPushCurrent_v2(intptr_t context) { CALL(""); stack[depth++] = context; return 0; }
int cuCtxPopCurrent_v2(intptr_t* context) { IN_CONTEXT(""); *context = stack[--depth]; return 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) {
  CALL("%d", *mode);
  int before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return 0;
}
int cuModuleLoadData(const void** module, const void* image) {
  IN_CONTEXT("%d", capture_mode);
  if (on_load) on_load(image);
  *module = image;
  return 0;
}
int cuModuleGetFunction(char** function, void* module, const char* name) {
  IN_CONTEXT("%s", name);
  void** handle = malloc(sizeof module + strlen(name) + 1);  // The name follows its module.
  *handle = module;
  *function = strcpy((char*)(handle + 1), name);
  return !module;
}
int cuModuleUnload(void* module) { IN_CONTEXT(""); return 0; }
int cuFuncGetAttribute(int* value, int attribute, char* function) {
  IN_CONTEXT("%s %d", function, attribute);
  *value = static_shared;
  return attribute != 1;
}
int cuFuncSetAttribute(char* function, int attribute, int value) {
  IN_CONTEXT("%s %d %d", function, attribute, value);
  return 0;
}
int cuLaunchKernel(char* function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                   unsigned tz, unsigned shared, uintptr_t stream, void** words, void** extra) {
  IN_CONTEXT("%s %u %u %u %u %u %u %u %zu", function, x, y, z, tx, ty, tz, shared, stream);
  if (on_launch) on_launch(function, x, tx, shared, words);
  return extra != NULL;
}
int cuMemAlloc_v2(void** address, size_t size) {
  IN_CONTEXT("%zu", size);
  if (!size || posix_memalign(address, 256, size)) return 1;
  if (size < 1 << 20) memset(*address, 0, size);  // So that kernels which never ran agree.
  return 0;
}
int cuMemFree_v2(void* address) { IN_CONTEXT(""); free(address); return 0; }
int cuMemPoolCreate(void** pool, const int* properties) {
  IN_CONTEXT("%d %d", properties[3], capture_mode);
  *pool = stack;
  return 0;
}
int cuMemPoolSetAttribute(void* pool, int attribute, uint64_t* value) { IN_CONTEXT(""); return pool != stack; }
int cuMemAllocFromPoolAsync(void** address, size_t size, void* pool, uintptr_t stream) {
  IN_CONTEXT("%zu %zu", size, stream);
  if (!size || pool != stack || posix_memalign(address, 256, size)) return 1;
  memset(*address, 0xff, size);
  return 0;
}
int cuMemFreeAsync(void* address, uintptr_t stream) { IN_CONTEXT("%zu", stream); free(address); return 0; }
int cuMemcpy(void* to, const void* from, size_t size) {
  IN_CONTEXT("%zu", size);
  memcpy(to, from, size);
  return 0;
}
int cuStreamSynchronize(void* stream) { IN_CONTEXT(""); return stream != NULL; }
int cuMemsetD32_v2(void* address, unsigned value, size_t count) { IN_CONTEXT("%zu", count); return 0; }
int cuEventCreate(void** event, unsigned flags) { IN_CONTEXT(""); *event = malloc(1); return 0; }
int cuEventRecord(void* event, void* stream) { IN_CONTEXT(""); return !event || stream; }
int cuEventElapsedTime(float* milliseconds, void* start, void* end) {
  IN_CONTEXT("");
  *milliseconds = 0.25;
  return start == end;
}

int cuDriverGetVersion(int* found) { CALL(""); *found = version; return 0; }

// One graph, which keeps its user objects until `destroy_graph`.
typedef struct { void (*destroy)(void*); void* data; } UserObject;
static UserObject* retained[64];
static int retained_count;

int cuStreamGetCaptureInfo_v2(void* stream, int* status, uint64_t* id, void** graph, void* nodes,
                              size_t* count) {
  IN_CONTEXT("%zu", (size_t)stream);
  *status = 1, *id = capture_id, *graph = retained;
  return nodes || count;
}
int cuUserObjectCreate(UserObject** object, void* data, void (*destroy)(void*), unsigned references,
                       unsigned flags) {
  IN_CONTEXT("");
  *object = malloc(sizeof(UserObject));
  **object = (UserObject){destroy, data};
  return references != 1 || flags != 1;
}
int cuGraphRetainUserObject(void* graph, UserObject* object, unsigned count, unsigned flags) {
  IN_CONTEXT("");
  retained[retained_count++] = object;
  return graph != retained || count != 1 || flags != 1;
}
void destroy_graph(void) {
  for (; retained_count; --retained_count)
    retained[retained_count - 1]->destroy(retained[retained_count - 1]->data);
}

// TVM's CUDA runtime loads only if these are here too. Nothing may call them.
void cuGetErrorName(void) { abort(); }
void cuLaunchKernelEx(void) { abort(); }
void cuTensorMapEncodeTiled(void) { abort(); }
