// Shared memory with a detector of races, asynchronous copies, and a trace for traffic.py.
extern "C" {
struct { int64_t (*rows)[6], room, count; } emulator_trace;
}

namespace emulator {
enum Access { SHARED, GLOBAL, MATRIX };  // As in traffic.py.
constexpr uint32_t UNDER_WAY = -1, SEVERAL = MOST_THREADS;

// When a byte was last written and read, and by which thread.
struct Use { uint32_t written, read; uint16_t writer, reader; };
struct Copy { int to, bytes; const void* from; unsigned group; };
struct Copies { Copy* list; unsigned count, room, commits; };
static char* shared;
static Use* uses;
static int shared_size;
static Copies copies[MOST_THREADS];

static void reserve_shared(unsigned bytes) {
  shared = (char*)realloc(shared, (shared_size = bytes) + 1);
  free(uses), uses = (Use*)calloc(bytes + 1, sizeof(Use));
  for (Copies& own : copies) own.count = 0;
}

static void poison_shared() { memset(shared, 0xff, shared_size); }  // NaN, in every type.

// `site` tells one instruction of a kernel from another.
static void trace(Access kind, void* site, uintptr_t address, int bytes) {
  if (emulator_trace.count++ >= emulator_trace.room) return;
  int64_t row[] = {kind, epoch, (int64_t)site, threadIdx.x, (int64_t)address, bytes};
  memcpy(emulator_trace.rows[emulator_trace.count - 1], row, sizeof row);
}

static char* touch(int offset, int bytes, bool writes) {
  if (offset < 0 || offset + bytes > shared_size) fail(OUTSIDE_SHARED);
  uint16_t self = threadIdx.x;
  for (Use* use = uses + offset; use < uses + offset + bytes; ++use) {
    if (use->written == UNDER_WAY) fail(IN_FLIGHT);
    bool shared_read = use->read == epoch && use->reader != self;
    if ((use->written == epoch && use->writer != self) || (writes && shared_read)) fail(RACE);
    if (writes) use->written = epoch, use->writer = self;
    else use->read = epoch, use->reader = shared_read ? SEVERAL : self;
  }
  return shared + offset;
}

// Finishes this thread's copies, but for the `later` last commits'. With -1, it finishes all.
static void land_copies(unsigned later) {
  Copies& own = copies[threadIdx.x];
  unsigned left = 0;
  for (Copy* copy = own.list; copy < own.list + own.count; ++copy) {
    if (int(own.commits - copy->group) <= int(later)) {
      own.list[left++] = *copy;
      continue;
    }
    memset(shared + copy->to, 0, 16), memcpy(shared + copy->to, copy->from, copy->bytes);
    for (int i = 0; i < 16; ++i) uses[copy->to + i].written = epoch;
  }
  own.count = left;
}
}  // namespace emulator

#define TVMOPS_SITE __builtin_return_address(0)
#define TVMOPS_TRACED __attribute__((noinline))

namespace tvmops {
struct Move {
  template <int BYTES = 16> static void word(void* to, const void* from) {
    if (((uintptr_t)to | (uintptr_t)from) % BYTES) emulator::fail(emulator::MISALIGNED);
    memcpy(to, from, BYTES);
  }
};
struct Load {
  template <int BYTES = 16> TVMOPS_TRACED static void word(void* to, const void* from) {
    emulator::trace(emulator::GLOBAL, TVMOPS_SITE, (uintptr_t)from, BYTES);
    Move::word<BYTES>(to, from);
  }
};
using Store = Move;

// A bundle holds its own source, and those of format 1 give no third argument.
TVMOPS_TRACED static char* shared_at(int offset, int bytes, bool writes = false) {
  emulator::trace(emulator::SHARED, TVMOPS_SITE, offset, bytes);
  return emulator::touch(offset, bytes, writes);
}

TVMOPS_TRACED static void copy_async(int to, const void* from, int bytes) {
  using namespace emulator;
  if ((to | (uintptr_t)from) % 16 || bytes < 0 || bytes > 16) fail(MISALIGNED);
  trace(SHARED, TVMOPS_SITE, to, 16), trace(GLOBAL, TVMOPS_SITE, (uintptr_t)from, bytes);
  touch(to, 16, true);
  for (int i = 0; i < 16; ++i) uses[to + i].written = UNDER_WAY;
  Copies& own = copies[threadIdx.x];
  if (own.count == own.room) own.list = (Copy*)realloc(own.list, (own.room += 64) * sizeof(Copy));
  own.list[own.count++] = {to, bytes, from, own.commits};
}
inline void commit_copies() { ++emulator::copies[threadIdx.x].commits; }
template <int LATER> void wait_for_copies() { emulator::land_copies(LATER); }
}  // namespace tvmops

