// Describes a strided input by a kernel's layout parameters, as runtime/strides.py does.

typedef struct {
  int64_t strides[MOST_AXES], runs[MOST_RUNS - 1], jumps[MOST_RUNS - 1];
} Layout;

typedef struct {
  int64_t count, step;
} Run;

// Finds the fewest runs that some axes lie in, from the innermost. It stops at one too many.
static int merged_runs(const Array* array, int begin, int end, Run runs[MOST_RUNS + 1]) {
  int count = 0;
  for (int axis = end - 1; axis >= begin && array->count && count <= MOST_RUNS; --axis) {
    int64_t size = array->shape[axis], step = stride_of(array, axis);
    if (count && step == runs[count - 1].count * runs[count - 1].step)
      runs[count - 1].count *= size;
    else if (size > 1)
      runs[count++] = (Run){size, step};
  }
  if (count) return count;
  // An axis of one element gets its dense stride, which never spoils a vector's alignment.
  *runs = (Run){product(array->shape + begin, end - begin) ?: 1,
                product(array->shape + end, array->rank - end)};
  return 1;
}

static int describe(Call* call, int place, Layout* layout) {
  const Input* input = call->entry->inputs + place;
  const Array* array = call->inputs + place;
  // The kernel reads no layout of hard labels, or of an input that is left out.
  bool is_read = array->type && (input->kind != HOLDS_LABELS || is_float(array->type));
  const Array blank = {.count = 1};
  if (!is_read) TRY(check_dense(call, array));
  if (!is_read) array = &blank;
  Run runs[MOST_RUNS + 1];
  int begin = 0, most = 0;
  for (int n = 0; n + 1 < input->rank; ++n) {
    int real = call->entry->class_axis < 0 ? call->axes[input->axes[n]].count : call->class_axis;
    int count = merged_runs(array, begin, begin + real * is_read, runs);
    begin += real * is_read, most = max_int64_t(most, count);
    layout->strides[n] = runs->step;
    if (!call->entry->axes[input->axes[n]].starred) continue;
    for (int64_t level = 0, points = 1; level < MOST_RUNS - 1; ++level) {
      const Run* own = runs + level;
      layout->runs[level] = points *= level < count ? own->count : 1;
      layout->jumps[level] = level + 1 < count ? own[1].step - own->count * own->step : 0;
    }
  }
  if (most <= MOST_RUNS && merged_runs(array, begin, array->rank, runs) == 1 && runs->step == 1)
    return 0;
  const char* rule =
      call->entry->class_axis >= 0 ? "its axes from the class axis on" : "its last axis";
  return INVALID(
      "%s has shape %s and strides %s, but %s must be dense, and the others lie in at most "
      "%d evenly spaced runs. Pass a dense copy.",
      array->name, SHAPE(array), as_tuple(array->strides, array->rank).text, rule, MOST_RUNS);
}
