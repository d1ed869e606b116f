// How many threads a kernel uses and where they come from, by the rules of runtime/threads.py.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_THREADS = 1024, FORKED_WITHOUT_EXEC = 0x40, PAUSE_SOFT = 1 };

static pthread_mutex_t setting_up =
    PTHREAD_MUTEX_INITIALIZER;  // For all that is done on first use.
static _Atomic int default_threads;
static _Atomic bool has_sought_pool;
static void* parallel;  // OpenMP's GOMP_parallel.
static int (*pause_pool)(int);

void tvmops_set_num_threads(int count) {
  tvmops_thread_count_1 = min_int64_t(max_int64_t(count, 0), MAX_THREADS);
}

// Returns 0 if there is none. Recent headers turn strtol into a function that glibc 2.28 lacks.
static int64_t number_in(const char* text, int words_before) {
  for (; text && words_before--; text += !!text) text = strchr(text, ' ');
  int64_t number = 0;
  for (text += text ? strspn(text, " ") : 0; text && *text >= '0' && *text <= '9'; ++text)
    number = min_int64_t(number * 10 + *text - '0', 1ll << 40);
  return number;
}

static Text start_of(const char* path) {
  Text content = {""};
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file >= 0 && read(file, content.text, sizeof content.text - 1) < 0) *content.text = 0;
  if (file >= 0) close(file);
  return content;
}

static int usable_cores(void) {
  cpu_set_t allowed;
  int64_t cores =
      sched_getaffinity(0, sizeof allowed, &allowed) ? MAX_THREADS : CPU_COUNT(&allowed);
  Text limit = start_of("/sys/fs/cgroup/cpu.max");
  int64_t quota = number_in(limit.text, 0)
                      ?: number_in(start_of("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").text, 0);
  int64_t period = number_in(limit.text, 1)
                       ?: number_in(start_of("/sys/fs/cgroup/cpu/cpu.cfs_period_us").text, 0);
  return quota && period ? min_int64_t(cores, (quota + period - 1) / period) : cores;
}

static int thread_count(void) {
  int chosen = tvmops_thread_count_1, usual = default_threads;
  if (chosen || usual) return chosen ?: usual;
  int64_t asked =
      number_in(getenv("TVMOPS_NUM_THREADS"), 0) ?: number_in(getenv("OMP_NUM_THREADS"), 0);
  default_threads = usual = min_int64_t(asked ?: usable_cores(), MAX_THREADS);
  return usual;
}

// A forked child gets no pool: it may have inherited one, whose threads it would wait for forever.
static void* openmp(void) {
  if (has_sought_pool) return parallel;
  pthread_mutex_lock(&setting_up);
  Text status = start_of("/proc/self/stat");
  if (!has_sought_pool && !(number_in(strrchr(status.text, ')'), 7) & FORKED_WITHOUT_EXEC)) {
    cpu_set_t allowed;  // Under OMP_PROC_BIND, loading pins this thread.
    bool known = !sched_getaffinity(0, sizeof allowed, &allowed);
    void* library = dlopen("libgomp.so.1", RTLD_NOW);
    if (library && (pause_pool = dlsym(library, "omp_pause_resource_all")))
      parallel = dlsym(library, "GOMP_parallel");
    if (known) sched_setaffinity(0, sizeof allowed, &allowed);
  }
  has_sought_pool = true;
  pthread_mutex_unlock(&setting_up);
  return parallel;
}

static void before_fork(void) {
  pthread_mutex_lock(&setting_up);
  if (pause_pool) pause_pool(PAUSE_SOFT);  // Else the child's other users of OpenMP would hang.
}
static void in_parent(void) { pthread_mutex_unlock(&setting_up); }
static void in_child(void) {
  has_sought_pool = true;
  parallel = NULL, pause_pool = NULL;
  in_parent();
}

// This is what pthread_atfork calls. That function is in no shared library.
int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void), void* owner);
__attribute__((constructor)) static void watch_forks(void) {
  __register_atfork(before_fork, in_parent, in_child, NULL);
}
