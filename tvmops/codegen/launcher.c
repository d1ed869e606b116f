// Linked into every CPU module: gives a kernel its working memory and runs its steps on threads.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#ifdef __x86_64__
#include <cpuid.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>
#else
#include <fenv.h>
#endif

enum { NO_MEMORY = -1 };
enum { PLAN = -1, COUNT = -2 };  // The same as in schedules/cpu/kernel.py.
enum {
  MAX_THREADS = 1024,
  STACK_WORDS = 512,
  CACHE_LINE = 64,
  STACK_BYTES = 8192,
  HUGE_PAGE = 2 << 20,
  // From here on, glibc maps fresh memory at each call, whose small pages are slow to fault in.
  FRESH_BYTES = 32 << 20,
  // Elements that repay one more thread: from OpenMP's pool, and started for this step alone.
  POOLED_GRAIN = 1 << 14,
  STARTED_GRAIN = 1 << 18,
  // Tasks are dealt in long runs, so that threads fault in different pages, but in several runs
  // for each thread, so that a slow core or a stretch of ignored rows evens out.
  RUNS_PER_THREAD = 8,
};

// Runs tasks [begin, end) of one body, where `table` holds the addresses of its temporaries. Two
// bodies write to `table` instead. COUNT gives the numbers of such addresses and of steps. PLAN
// gives, for `thread` threads, the bytes of working memory, each address as an offset into that
// or else negated, and each Step.
typedef int32_t (*Kernel)(const void* arguments, int64_t* table, int64_t body, int64_t begin,
                          int64_t end, int64_t thread);
typedef struct {
  int64_t tasks, rounds, elements, body, first_address;
} Step;
typedef void (*Parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

typedef struct {
  Kernel kernel;
  const void* arguments;
  int64_t* table;
  int64_t body, tasks, first, run;
  _Atomic int64_t next_task, next_thread;
} Job;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

#ifdef __x86_64__
static int amx_granted;

// Linux ends a process at its first tile instruction, unless it has asked for their registers.
static void ask_for_amx(void) {
  enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST = 0x1023, TILE_DATA = 18 };
  const char* setting = getenv("TVMOPS_AMX");
  unsigned a, b, c, d;
  amx_granted = !(setting && !strcmp(setting, "0")) && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
                d & AMX_BF16 && d & AMX_TILE && !syscall(SYS_arch_prctl, REQUEST, TILE_DATA);
}

// Only a bfloat16 product calls this: the registers make each of the process's signal frames larger.
int32_t tvmops_amx(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ask_for_amx);
  return amx_granted;
}
#endif

// Every thread computes in one floating-point mode, whatever its owner has set, so that the bits
// do not depend on who ran a task. It is the default one, which keeps subnormal numbers.
static void work(void* data) {
  Job* job = data;
#ifdef __x86_64__
  unsigned mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
#else
  fenv_t mode;
  fegetenv(&mode);
  fesetenv(FE_DFL_ENV);
#endif
  int64_t thread = atomic_fetch_add(&job->next_thread, 1);
  for (int64_t begin; (begin = atomic_fetch_add(&job->next_task, job->run)) < job->tasks;) {
    int64_t end = least(begin + job->run, job->tasks);
    job->kernel(job->arguments, job->table, job->body, job->first + begin, job->first + end, thread);
  }
#ifdef __x86_64__
  _mm_setcsr(mode);
#else
  fesetenv(&mode);
#endif
}

static void* start(void* job) {
  work(job);
  return NULL;
}

// Under OMP_PROC_BIND, OpenMP pins each thread that calls it. That is undone here.
static void run_on_pool(Job* job, int threads, Parallel parallel) {
#ifdef __linux__
  cpu_set_t before, after;
  int known = !sched_getaffinity(0, sizeof before, &before);
  parallel(work, job, threads, 0);
  if (known && !sched_getaffinity(0, sizeof after, &after) && !CPU_EQUAL(&before, &after))
    sched_setaffinity(0, sizeof before, &before);
#else
  parallel(work, job, threads, 0);
#endif
}

static void run_step(Job* job, int64_t elements, int threads, Parallel parallel) {
  int64_t useful = least(job->tasks, elements / (parallel ? POOLED_GRAIN : STARTED_GRAIN));
  int pool = threads;
  threads = least(threads, useful);
  if (threads <= 1) {
    job->run = job->tasks;
    work(job);
    return;
  }
  job->run = (job->tasks - 1) / (threads * RUNS_PER_THREAD) + 1;
  if (parallel) {
    // A smaller team would end the pool's other threads, for the next call to start them again.
    run_on_pool(job, pool, parallel);
    return;
  }
  pthread_t helpers[MAX_THREADS];
  int started = 0;  // If the system refuses a thread, the others take its tasks.
  while (started < threads - 1 && !pthread_create(&helpers[started], NULL, start, job)) ++started;
  work(job);
  while (started) pthread_join(helpers[--started], NULL);
}

static int64_t run_plan(Kernel kernel, const void* arguments, int64_t* plan, int64_t addresses,
                        int64_t steps, int threads, Parallel parallel) {
  int64_t bytes = plan[0], *table = plan + 1;
  _Alignas(CACHE_LINE) char small[STACK_BYTES];
  char* heap = NULL;
  if (bytes < 0) return NO_MEMORY;  // The count has overflowed.
  if (bytes >= STACK_BYTES && !(heap = malloc(bytes + 2 * CACHE_LINE))) return NO_MEMORY;
  char* memory = heap ? heap + -(uintptr_t)heap % CACHE_LINE : small;
  if (bytes >= FRESH_BYTES)
    madvise(heap + -(uintptr_t)heap % HUGE_PAGE, bytes - HUGE_PAGE, MADV_HUGEPAGE);
  for (int64_t i = 0; i < addresses; ++i)
    table[i] = table[i] < 0 ? -table[i] : table[i] + (int64_t)memory;

  // The memory starts with the fault. The kernel fills it before it writes any result.
  volatile int64_t* faults = (int64_t*)memory;
  *faults = 0;
  for (const Step* step = (Step*)(table + addresses); steps-- && *faults <= 0; ++step) {
    for (int64_t first = 0; step->tasks > 0 && first < step->tasks * step->rounds; first += step->tasks) {
      Job job = {kernel, arguments, table + step->first_address, step->body, step->tasks, first};
      run_step(&job, step->elements, threads, parallel);
    }
  }
  int64_t status = *faults > 0 ? *faults : 0;
  free(heap);
  return status;
}

// Returns 0, NO_MEMORY, or the positive number by which the kernel reports bad data.
int64_t tvmops_run(Kernel kernel, const void* arguments, int threads, Parallel parallel) {
  int64_t small[STACK_WORDS], *plan = small;
  kernel(arguments, small, COUNT, 0, 0, threads);
  int64_t addresses = small[0], steps = small[1];
  size_t bytes = (1 + addresses) * sizeof *plan + steps * sizeof(Step);
  if (bytes > sizeof small && !(plan = malloc(bytes))) return NO_MEMORY;
  kernel(arguments, plan, PLAN, 0, 0, threads);
  int64_t status = run_plan(kernel, arguments, plan, addresses, steps, threads, parallel);
  if (plan != small) free(plan);
  return status;
}
