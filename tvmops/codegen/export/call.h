// What is known of one call, and how it reports a failure.
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// Other exports in the process bind to the same variables, since they share the functions that
// read them. So a change of layout needs new names.
__thread struct {
  void* stream;
  char message[2048];
} tvmops_thread_1;
_Atomic int tvmops_thread_count_1;

const char* tvmops_last_error(void) { return tvmops_thread_1.message; }
void tvmops_set_stream(void* stream) { tvmops_thread_1.stream = stream; }

typedef struct {
  const char* name;
  Type type;
  char* data;
  int rank;
  const int64_t *shape, *strides;  // The latter is null if it is dense.
  int64_t count;
  uintptr_t low, high;  // Its first byte, and the one after its last.
} Array;

// The real axes behind a named one.
typedef struct {
  const int64_t* sizes;
  int count;
  int64_t size;
  const char* setter;
} Sizes;

typedef struct {
  const Entry* entry;
  Array *inputs, *results, *gradients;  // If it differentiates, `results` are the upstreams.
  const Array* first;
  DLDevice device;
  Word* options;
  bool* given;
  Sizes* axes;
  int64_t inner;
  int class_axis;
  // The rows around a class axis, or the shape to which the inputs broadcast.
  int rank;
  int64_t shape[MOST_AXES];
  int pattern_length;
  uint64_t pattern[BROADCAST_AXES];
  int64_t merged[BROADCAST_AXES];
  const Kernel* kernel;
  __int128* values;  // Of its formulas.
} Call;

#define TRY(step) \
  for (int status = (step); status;) return status

__attribute__((format(printf, 3, 4), cold)) static int fail(const Entry* entry, int status,
                                                            const char* format, ...) {
  char* message = tvmops_thread_1.message;
  int used = snprintf(message, 256, "%.250s: ", entry->name);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof tvmops_thread_1.message - used, format, values);
  va_end(values);
  return status;
}
#define INVALID(...) fail(call->entry, TVMOPS_INVALID_ARGUMENT, __VA_ARGS__)
#define UNAVAILABLE(...) fail(call->entry, TVMOPS_UNAVAILABLE, __VA_ARGS__)

// A part of a message. What does not fit is left out.
typedef struct {
  char text[400];
} Text;

__attribute__((format(printf, 2, 3))) static void append(Text* to, const char* format, ...) {
  size_t used = strlen(to->text);
  va_list values;
  va_start(values, format);
  vsnprintf(to->text + used, sizeof to->text - used, format, values);
  va_end(values);
}

static Text listed(const int64_t* numbers, int count) {
  Text list = {""};
  for (int n = 0; n < count; ++n) append(&list, "%s%" PRId64, n ? ", " : "", numbers[n]);
  return list;
}

static Text as_tuple(const int64_t* sizes, int count) {
  Text tuple = {""};
  append(&tuple, "(%s%s)", listed(sizes, count).text, count == 1 ? "," : "");
  return tuple;
}
#define SHAPE(array) as_tuple((array)->shape, (array)->rank).text
