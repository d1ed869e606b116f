// Runs a kernel on the caller's CUDA stream, with no wait. The driver is loaded at the first such
// call.
#include "driver.h"

enum { OLDEST_CHIP = 80, FILL_THREADS = 256 };
static const uint64_t POOL_BYTES_KEPT = 256
                                        << 20;  // More goes back to the system at the next wait.

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  DRIVER_FUNCTIONS(DECLARE)
  bool is_loaded;
} driver;

typedef struct {
  _Atomic bool is_open;
  int chip, target, shared_limit;
  void *context, *pool;
} Gpu;
static Gpu gpus[MOST_GPUS];

typedef struct Loaded {
  int room;  // The shared memory that a launch of any of the kernels may ask for.
  void* kernels[];
} Loaded;

static int refused(const Call* call, int status, const char* remedy) {
  if (status == ERROR_OUT_OF_MEMORY) return lacks_memory(call);
  const char* text = NULL;
  driver.cuGetErrorString(status, &text);
  return UNAVAILABLE("the CUDA kernel cannot run on %s: the driver reports: %s (error %d).%s",
                     device_name(call->device).text, text ?: "unknown error", status, remedy);
}
#define DRIVER(name, ...) \
  for (int status = driver.name(__VA_ARGS__); status;) return refused(call, status, "")

static int load_driver(const Call* call) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
#define LACKING "%s is on a GPU, but NVIDIA's driver (libcuda.so.1) is "
  if (!library) return UNAVAILABLE(LACKING "not installed.", call->first->name);
#define LOAD(function, ...)                           \
  if (!(driver.function = dlsym(library, #function))) \
    return UNAVAILABLE(LACKING "too old.", call->first->name);
  DRIVER_FUNCTIONS(LOAD)
  DRIVER(cuInit, 0);
  driver.is_loaded = true;
  return 0;
}

// Machine code runs on later chips of its own major version.
static int target_for(int chip) {
  int count;
  const Target* all = targets(&count);
  for (int n = 0; n < count; ++n)
    if (all[n].level < 0 &&
        (all[n].chip ? all[n].chip <= chip && all[n].chip / 10 == chip / 10 : chip >= OLDEST_CHIP))
      return n;
  return -1;
}

// It uses the primary context, as the CUDA runtime does.
static int open_gpu(const Call* call, Gpu* gpu) {
  if (!driver.is_loaded) TRY(load_driver(call));
  int device, major, minor;
  DRIVER(cuDeviceGet, &device, call->device.device_id);
  DRIVER(cuDeviceGetAttribute, &major, DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  DRIVER(cuDeviceGetAttribute, &minor, DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  DRIVER(cuDeviceGetAttribute, &gpu->shared_limit,
         DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
  gpu->chip = 10 * major + minor;
  if ((gpu->target = target_for(gpu->chip)) < 0)
    return UNAVAILABLE("the library has code for %s, but %s is sm_%d. %s.", held_targets().text,
                       device_name(call->device).text, gpu->chip,
                       gpu->chip < OLDEST_CHIP ? "The kernels need sm_80 or later"
                                               : "Export it with `--target cuda`");
  DRIVER(cuDevicePrimaryCtxRetain, &gpu->context, device);
  gpu->is_open = true;
  return 0;
}

static int choose_for_gpu(Call* call) {
  if (call->device.device_id < 0 || call->device.device_id >= MOST_GPUS)
    return INVALID("%s is on GPU %d, but its number must be from 0 to %d.", call->first->name,
                   call->device.device_id, MOST_GPUS - 1);
  int count, status = 0;
  const Target* all = targets(&count);
  if (all[count - 1].level >= 0)
    return UNAVAILABLE(
        "%s is on a GPU, but the library has code for %s. Export it with `--target cuda`.",
        call->first->name, held_targets().text);
  Gpu* gpu = gpus + call->device.device_id;
  if (!gpu->is_open) {
    pthread_mutex_lock(&setting_up);
    if (!gpu->is_open) status = open_gpu(call, gpu);
    pthread_mutex_unlock(&setting_up);
  }
  return status ?: choose(call, gpu->target, gpu->chip);
}

static int find_kernels(const Gpu* gpu, const DeviceCode* code, void* module, Loaded* loaded) {
  loaded->room = gpu->shared_limit;
  for (int n = 0, taken; n < code->count; ++n) {
    TRY(driver.cuModuleGetFunction(loaded->kernels + n, module, code->names[n]));
    TRY(driver.cuFuncGetAttribute(&taken, FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, loaded->kernels[n]));
    int room = gpu->shared_limit - taken;
    TRY(driver.cuFuncSetAttribute(loaded->kernels[n], FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  room));
    loaded->room = min_int64_t(loaded->room, room);
  }
  return 0;
}

static int load_code(const Call* call, Gpu* gpu, DeviceCode* code) {
  if (!gpu->pool) {
    PoolProperties own = {MEM_ALLOCATION_TYPE_PINNED, 0, MEM_LOCATION_TYPE_DEVICE,
                          call->device.device_id};
    DRIVER(cuMemPoolCreate, &gpu->pool, &own);
    DRIVER(cuMemPoolSetAttribute, gpu->pool, MEMPOOL_ATTR_RELEASE_THRESHOLD,
           (void*)&POOL_BYTES_KEPT);
  }
  Loaded* loaded = malloc(sizeof *loaded + code->count * sizeof *loaded->kernels);
  if (!loaded) return lacks_memory(call);
  void* module = NULL;
  int status =
      driver.cuModuleLoadData(&module, code->image) ?: find_kernels(gpu, code, module, loaded);
  if (!status) {
    code->loaded[call->device.device_id] = loaded;
    return 0;
  }
  if (module) driver.cuModuleUnload(module);
  free(loaded);
  int version = 0;
  driver.cuDriverGetVersion(&version);
  Text remedy = {""};
  append(&remedy, " The driver is for CUDA %d.%d. If the nvcc was later, upgrade the driver",
         version / 1000, version % 1000 / 10);
  append(&remedy,
         status == ERROR_UNSUPPORTED_PTX_VERSION ? ", or export with `--target cuda:sm_%d`." : ".",
         gpu->chip);
  return refused(call, status, remedy.text);
}

// Loading is no part of a graph that is being captured.
static int loaded_code(const Call* call, Gpu* gpu, DeviceCode* code, const Loaded** loaded) {
  if ((*loaded = code->loaded[call->device.device_id])) return 0;
  int mode = STREAM_CAPTURE_MODE_RELAXED;
  DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  pthread_mutex_lock(&setting_up);
  int status = code->loaded[call->device.device_id] ? 0 : load_code(call, gpu, code);
  pthread_mutex_unlock(&setting_up);
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  *loaded = code->loaded[call->device.device_id];
  return status;
}

static int fill_on_gpu(const Queue* queue, const Piece* piece) {
  Word words[] = {
      *piece->argument, {piece->count}, {piece->size}, {(intptr_t)piece->from}, {piece->bits}};
  int64_t blocks = (piece->count + FILL_THREADS - 1) / FILL_THREADS;
  return queue_step(queue, NULL, 0, blocks, FILL_THREADS, 0, blocks > 0, 5, words);
}

// The memory is taken and returned in the stream's order, so a captured graph owns its own.
static int queue_kernels(Call* call, Gpu* gpu, Word* arguments, const Scratch* scratch,
                         void* stream) {
  int count;
  const Loaded *own, *fill;
  TRY(loaded_code(call, gpu, call->kernel->code, &own));
  TRY(loaded_code(call, gpu, targets(&count)[gpu->target].fill, &fill));
  Launcher* launcher = call->kernel->entry;
  Queue queue = {driver.cuLaunchKernel, fill->kernels, own->room, stream};
  Needs needs;
  launcher(arguments, &queue, &needs);
  if (needs.shared_bytes > own->room)
    return UNAVAILABLE("the CUDA kernel cannot run on %s: its tiles need %" PRId64
                       " bytes of shared memory, but a "
                       "block may have %d.",
                       device_name(call->device).text, needs.shared_bytes, own->room);
  __int128 bytes = scratch->bytes + needs.workspace_bytes;
  if (needs.workspace_bytes < 0 || bytes > MOST_ELEMENTS) return lacks_memory(call);
  uint64_t memory = 0;
  if (bytes) DRIVER(cuMemAllocFromPoolAsync, &memory, bytes, gpu->pool, stream);
  int status = 0;
  for (const Piece* piece = scratch->pieces; piece < scratch->pieces + scratch->count && !status;
       ++piece) {
    piece->argument->i = memory + piece->offset;
    status = fill_on_gpu(&queue, piece);
  }
  queue.kernels = own->kernels, queue.workspace = memory + scratch->bytes;
  status = status ?: launcher(arguments, &queue, NULL);
  int freed = bytes ? driver.cuMemFreeAsync(memory, stream) : 0;
  return status || freed ? refused(call, status ?: freed, "") : 0;
}

static int run_on_gpu(Call* call, Word* arguments, const Scratch* scratch, void* stream) {
  Gpu* gpu = gpus + call->device.device_id;
  DRIVER(cuCtxPushCurrent_v2, gpu->context);
  int status = queue_kernels(call, gpu, arguments, scratch, stream);
  void* popped;
  driver.cuCtxPopCurrent_v2(&popped);
  return status;
}
