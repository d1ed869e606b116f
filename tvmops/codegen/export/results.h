// Checks what depends on the kernel: its requirements, and the arrays that it writes.

static Text arguments_used(const Call* call, const Requirement* own, bool* any_empty) {
  Text given = {""};
  for (int n = 0; n < own->count; ++n) {
    const Parameter* parameter = call->kernel->variant->parameters + own->parameters[n];
    int of = parameter->of;
    bool is_size = parameter->role == OF_SIZE;
    *any_empty |= is_size && !call->axes[of].size;
    append(&given, "%s%s = %s", n ? " and " : "",
           is_size ? call->entry->axes[of].name : call->entry->options[of].name,
           spelled(is_size ? integer(call->axes[of].size) : as_passed(call, of)).text);
  }
  return given;
}

static int check_requirements(Call* call) {
  const Variant* variant = call->kernel->variant;
  for (int n = 0; n < variant->requirement_count; ++n) {
    const Requirement* own = variant->requirements + n;
    __int128 value = call->values[own->formula];
    if (own->stage ? value >= 0 : value != 0) continue;
    bool any_empty = false;
    Text given = arguments_used(call, own, &any_empty);
    if (!own->stage) return INVALID("%s. The call has %s.", own->message, given.text);
    if (!any_empty)  // Otherwise the stage is empty too.
      return INVALID("with %s, the stage %s has an axis of size %" PRId64
                     ". No size may be negative.",
                     given.text, own->stage, (int64_t)max___int128(value, INT64_MIN));
  }
  return 0;
}

static bool is_reduced(const Call* call) {
  return call->entry->reduction >= 0 && call->options[call->entry->reduction].i;
}

static int64_t formula_value(const Call* call, int number) {
  return min___int128(max___int128(call->values[number], -1), INT64_MAX);
}

// Returns the rank, which may be more than `shape` has room for.
static int result_shape(const Call* call, const Result* result, int64_t shape[MOST_AXES]) {
  const Array* leader = call->inputs + call->entry->leader;
  int rank = 0;
#define ADD(sizes, count) \
  for (int i = 0; i < (count); ++i, ++rank) shape[min_int64_t(rank, MOST_AXES - 1)] = (sizes)[i]
  if (call->entry->broadcasts)
    ADD(call->shape, call->rank);
  else if (call->entry->is_like_leader)
    ADD(leader->shape, leader->rank);
  else if (!is_reduced(call))
    for (const int* axis = result->axes; axis < result->axes + result->rank; ++axis) {
      if (*axis >= 0)
        ADD(call->axes[*axis].sizes, call->axes[*axis].count);
      else
        ADD((int64_t[]){formula_value(call, ~*axis)}, 1);
    }
  return rank;
}

static int check_layout(Call* call, const Array* array, Type type, const int64_t* shape, int rank) {
  if (array->type == type && same_sizes(array->shape, array->rank, shape, rank)) return 0;
  return INVALID("%s is %s with shape %s, but must be %s with shape %s.", array->name,
                 types[array->type].name, SHAPE(array), types[type].name,
                 as_tuple(shape, min_int64_t(rank, MOST_AXES)).text);
}

// Such an upstream is one number, whatever its shape.
static bool is_one_value(const Array* array) {
  return !array->rank || (array->count > 1 && array->high - array->low == item_size(array->type));
}

static int check_apart(Call* call, const Array* out, const Array* others, int count,
                       const bool* may_be) {
  for (int n = 0; n < count; ++n) {
    const Array* other = others + n;
    if (out->high <= other->low || other->high <= out->low) continue;
    bool allowed = may_be && may_be[n];
    if (allowed && other->data == out->data && !other->strides && other->type == out->type &&
        same_sizes(out->shape, out->rank, other->shape, other->rank))
      continue;
    return INVALID("%s overlaps %s, but must %s.", out->name, other->name,
                   allowed ? "be exactly that array, or share no memory with it"
                           : "share no memory with it: this kernel cannot work in its place");
  }
  return 0;
}

static int check_results(Call* call) {
  const Entry* entry = call->entry;
  for (int n = 0; n < entry->result_count; ++n) {
    const Result* result = call->kernel->variant->results + n;
    Array* array = call->results + n;
    int64_t shape[MOST_AXES];
    int rank = result_shape(call, result, shape);
    if (entry->differentiates) {
      if (!is_float(result->type)) *array = (Array){array->name};
      if (array->rank) TRY(check_layout(call, array, array->type, shape, rank));
      if (!is_one_value(array)) TRY(check_dense(call, array));
      continue;
    }
    TRY(check_layout(call, array, result->type, shape, rank));
    TRY(check_dense(call, array));
    TRY(check_apart(call, array, call->inputs, entry->input_count, result->overwrites));
    TRY(check_apart(call, array, call->results, n, NULL));
  }
  return 0;
}

static int check_gradients(Call* call) {
  const Entry* entry = call->entry;
  int wanted = 0;
  for (int n = 0; n < entry->input_count; ++n) wanted += !!call->gradients[n].type;
  if (!wanted) return INVALID("every gradient is None. The call is %s.", entry->usage);
  bool may_be[entry->input_count];
  memset(may_be, 0, sizeof may_be);
  *may_be =
      entry->reduction >= 0 && wanted == 1;  // Only a loss's kernels read before they overwrite.
  for (int n = 0; n < entry->input_count; ++n) {
    const Array *gradient = call->gradients + n, *input = call->inputs + n;
    if (!gradient->type) continue;
    if (!is_float(input->type))
      return INVALID("%s is given, but %s is %s, so it has no gradient.", gradient->name,
                     input->name, types[input->type].name);
    TRY(check_layout(call, gradient, input->type, input->shape, input->rank));
    TRY(check_dense(call, gradient));
    TRY(check_apart(call, gradient, call->inputs, entry->input_count, may_be));
    TRY(check_apart(call, gradient, call->results, entry->result_count, NULL));
    TRY(check_apart(call, gradient, call->gradients, n, NULL));
  }
  return 0;
}
