// An export's operators as data, which tables.py writes. The names are those of docs/formats.md.
#include <dlpack/dlpack.h>
#include <stdbool.h>

#include "queue.h"

enum { MOST_AXES = 64, BROADCAST_AXES = 12, MOST_RUNS = 3, UPSTREAM_REPEATS = 256, MOST_GPUS = 64 };

typedef enum {
  ABSENT,
  FLOAT32,
  FLOAT64,
  FLOAT16,
  BFLOAT16,
  BOOL,
  INT64,
  INT32,
  INT16,
  INT8,
  UINT64,
  UINT32,
  UINT16,
  UINT8,
  TYPES
} Type;

typedef struct {
  const char* name;  // With no star.
  bool starred;
  int64_t fixed;  // Or -1.
} Axis;

typedef struct {
  const char *name, *gradient_name;  // The latter is null unless the entry takes a gradient.
  const char* shape_string;
  enum { HOLDS_FLOAT, HOLDS_INT, HOLDS_BOOL, HOLDS_LABELS, HOLDS_MASK } kind;
  enum { NO_NEUTRAL, ONES, UNIFORM } neutral;
  bool optional, loose, probabilities;
  int rank;
  const int* axes;
} Input;

typedef struct {
  const char* name;
  enum { IS_FLOAT, IS_INT, IS_BOOL, IS_REDUCTION, IS_AXIS } kind;
  bool optional, is_switch;
  Word unset;
  double low, high;
  int at_most;  // Or -1.
} Option;

typedef struct {
  enum {
    OF_INPUT,
    OF_UPSTREAM,
    OF_UPSTREAM_STEP,
    OF_UPSTREAM_GIVEN,
    OF_RESULT,
    OF_TOTAL,
    OF_GRADIENT,
    OF_RESIDUAL,
    OF_COMPUTES_RESIDUALS,
    OF_SIZE,
    OF_INNER,
    OF_OPTION,
    OF_STRIDE,
    OF_RUN,
    OF_JUMP
  } role;
  int of, number;
} Parameter;

// An `axis` below is a named one's place, or else ~n for the kernel's formula n.
typedef struct {
  Type type, upstream_type;
  int rank;
  const int* axes;
  const bool* overwrites;
} Result;

// A `te.require`, or else the size of a stage, which may not be negative. It reads these
// parameters.
typedef struct {
  int formula;
  const char *message, *stage;
  int count;
  const int* parameters;
} Requirement;

typedef struct {
  const char* target;
  int axis, source;
  bool direct;
} Bound;

typedef struct {
  int chip;  // 0 for the CPU.
  int64_t fewest_rows, most_rows, classes;
  bool strided;
} Tuning;

typedef struct {
  const void* image;
  int count;
  const char* const* names;
  _Atomic(struct Loaded*) loaded[MOST_GPUS];
} DeviceCode;

typedef struct {
  const char* name;
  int level, chip;  // The former is -1 for CUDA, where a chip of 0 stands for any.
  DeviceCode* fill;
} Target;

typedef struct {
  const Type* types;
  const bool *given, *gradients;
  int pattern_length;
  const uint64_t* pattern;  // A bit for each input.
  const Tuning* tuning;
  int parameter_count, formula_count, requirement_count;
  const Parameter* parameters;
  // The first formulas are the residuals' bytes. No sum or product of two arguments overflows.
  void (*formulas)(const Word* arguments, __int128* values);
  const Result* results;
  const Requirement* requirements;
  const Bound* bounds;
} Variant;

typedef struct {
  int target;
  const Variant* variant;
  void* entry;  // For `tvmops_run`, or else a Launcher.
  DeviceCode* code;
} Kernel;

// NAME or NAME_grad. Of the kernels that serve a call, the first is the best.
typedef struct {
  const char *name, *usage;
  bool differentiates, broadcasts, is_tuple, is_like_leader;
  int leader, reduction, class_axis, ignore_index;  // The last three are options' places, or -1.
  int input_count, option_count, result_count, gradient_count, axis_count, kernel_count;
  const Input* inputs;
  const Option* options;
  const char* const* result_names;  // The upstreams', if it differentiates.
  const Axis* axes;
  const Kernel* kernels;
} Entry;

static const Target* targets(int* count);  // The best first.
