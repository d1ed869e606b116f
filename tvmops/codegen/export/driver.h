// What an export uses of the CUDA driver's C interface. A test compares it with cuda.h.
#define DRIVER_FUNCTIONS(X)                                                                      \
  X(cuInit, unsigned)                                                                            \
  X(cuDriverGetVersion, int*)                                                                    \
  X(cuGetErrorString, int, const char**)                                                         \
  X(cuDeviceGet, int*, int)                                                                      \
  X(cuDeviceGetAttribute, int*, int, int)                                                        \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                       \
  X(cuCtxPushCurrent_v2, void*)                                                                  \
  X(cuCtxPopCurrent_v2, void**)                                                                  \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                     \
  X(cuModuleLoadData, void**, const void*)                                                       \
  X(cuModuleUnload, void*)                                                                       \
  X(cuModuleGetFunction, void**, void*, const char*)                                             \
  X(cuFuncGetAttribute, int*, int, void*)                                                        \
  X(cuFuncSetAttribute, void*, int, int)                                                         \
  X(cuMemPoolCreate, void**, const PoolProperties*)                                              \
  X(cuMemPoolSetAttribute, void*, int, void*)                                                    \
  X(cuMemAllocFromPoolAsync, uint64_t*, size_t, void*, void*)                                    \
  X(cuMemFreeAsync, uint64_t, void*)                                                             \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

typedef struct {
  int allocation_type, handle_types, location_type, location;
  void* security;
  char reserved[64];
} PoolProperties;

// Each is cuda.h's name, without its CU_ or CUDA_.
enum {
  ERROR_OUT_OF_MEMORY = 2,
  ERROR_UNSUPPORTED_PTX_VERSION = 222,
  DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
  FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1,
  FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  STREAM_CAPTURE_MODE_RELAXED = 2,
  MEM_ALLOCATION_TYPE_PINNED = 1,
  MEM_LOCATION_TYPE_DEVICE = 1,
  MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
};
