// Matches the inputs' shapes with the named axes, as runtime/shapes.py and broadcasting.py do.

static Sizes sizes_of(const int64_t* sizes, int count, const char* setter) {
  return (Sizes){sizes, count, product(sizes, count), setter};
}

static Text size_words(Sizes own) {
  return own.count == 1 ? listed(own.sizes, 1) : as_tuple(own.sizes, own.count);
}

// Finds the real axes behind each of an input's named ones.
static int split(Call* call, const Input* input, const Array* array, Sizes* parts) {
  if (input->loose && array->rank == 2 && (array->shape[0] == 1 || array->shape[1] == 1))
    return *parts = sizes_of(&array->count, 1, input->name), 0;
  int starred = 0;
  for (int n = 0; n < input->rank; ++n) starred |= call->entry->axes[input->axes[n]].starred;
  int needed = input->rank - starred, spare = array->rank - needed;
  if (spare < 0 ? input->kind != HOLDS_MASK : spare && !starred) {
    if (!needed)
      return INVALID("%s has shape %s, but must be one number.", input->name, SHAPE(array));
    return INVALID("%s has shape %s, but needs %s%d ax%cs: \"%s\".", input->name, SHAPE(array),
                   starred ? "at least " : "", needed, needed == 1 ? 'i' : 'e',
                   input->shape_string);
  }
  for (int n = 0, at = 0; n < input->rank; at += parts[n++].count) {
    int count = spare < 0                                   ? n >= input->rank - array->rank
                : call->entry->axes[input->axes[n]].starred ? spare
                                                            : 1;
    parts[n] = sizes_of(array->shape + at, count, input->name);
  }
  return 0;
}

static int match_axes(Call* call) {
  const Entry* entry = call->entry;
  for (int place = 0; place < entry->input_count; ++place) {
    const Input* input = entry->inputs + place;
    const Array* array = call->inputs + place;
    if (!array->type) continue;
    Sizes parts[input->rank + 1];
    TRY(split(call, input, array, parts));
    for (int n = 0; n < input->rank; ++n) {
      const Axis* axis = entry->axes + input->axes[n];
      Sizes *known = call->axes + input->axes[n], found = parts[n];
      if (!known->setter && axis->fixed < 0) *known = found;
      if (same_sizes(known->sizes, known->count, found.sizes, found.count)) continue;
      if (axis->fixed >= 0)
        return INVALID("%s has shape %s, but its axes must be \"%s\".", input->name, SHAPE(array),
                       input->shape_string);
      return INVALID("%s has shape %s, so %s = %s, but %s has %s = %s.", input->name, SHAPE(array),
                     axis->name, size_words(found).text, known->setter, axis->name,
                     size_words(*known).text);
    }
  }
  return 0;
}

static int check_labels(Call* call, const Array* labels) {
  const Array* scores = call->inputs;
  bool soft = same_sizes(labels->shape, labels->rank, scores->shape, scores->rank);
  if (is_float(labels->type))
    return soft ? 0
                : INVALID(
                      "%s is %s, so it is read as soft labels and needs shape %s, but has "
                      "shape %s. For class indices, pass integers.",
                      labels->name, types[labels->type].name, SHAPE(scores), SHAPE(labels));
  if (same_sizes(labels->shape, labels->rank, call->shape, call->rank)) return 0;
  int64_t kept[MOST_AXES];
  memcpy(kept, scores->shape, scores->rank * sizeof *kept);
  kept[call->class_axis] = 1;
  if (same_sizes(labels->shape, labels->rank, kept, scores->rank)) return 0;
  return INVALID(
      "%s holds integers, so it is read as class indices and needs shape %s or %s, but "
      "has shape %s.%s",
      labels->name, SHAPE(call), as_tuple(kept, scores->rank).text, SHAPE(labels),
      soft ? " For soft labels, pass floats." : "");
}

static int match_classes(Call* call, int64_t axis) {
  const Entry* entry = call->entry;
  const Array* first = call->inputs;
  if (!first->rank)
    return INVALID("%s is a single number, but needs an axis of classes.", first->name);
  if (axis < -first->rank || axis >= first->rank)
    return INVALID("axis is %" PRId64 ", but %s has shape %s, so axis must be from %d to %d.", axis,
                   first->name, SHAPE(first), -first->rank, first->rank - 1);
  call->class_axis = axis += axis < 0 ? first->rank : 0;
  for (int n = 0; n < first->rank; ++n)
    if (n != axis) call->shape[call->rank++] = first->shape[n];
  const int64_t* classes = first->shape + axis;
  call->axes[entry->inputs->axes[0]] = sizes_of(call->shape, call->rank, first->name);
  call->axes[entry->inputs->axes[1]] = sizes_of(classes, 1, first->name);
  call->inner = product(classes + 1, first->rank - axis - 1);
  for (int place = 1; place < entry->input_count; ++place) {
    const Array* array = call->inputs + place;
    if (array->type && entry->inputs[place].kind == HOLDS_LABELS) {
      TRY(check_labels(call, array));
    } else if (array->type && !same_sizes(array->shape, array->rank, classes, 1)) {
      return INVALID("%s has shape %s, but %s has %" PRId64 " classes, so it needs shape %s.",
                     array->name, SHAPE(array), first->name, *classes, as_tuple(classes, 1).text);
    }
  }
  return 0;
}

// Neighbouring axes that the same inputs have are merged into one of the pattern.
static int broadcast(Call* call) {
  uint64_t all = 0;
  for (int n = 0; n < call->entry->input_count; ++n) {
    call->rank = max_int64_t(call->rank, call->inputs[n].rank);
    all |= (uint64_t)!!call->inputs[n].type << n;
  }
  for (int axis = 0; axis < call->rank; ++axis) {
    const Array* setter = NULL;
    uint64_t here = 0;
    int64_t size = 1;
    for (int n = 0; n < call->entry->input_count; ++n) {
      const Array* array = call->inputs + n;
      int own = axis - call->rank + array->rank;
      if (own < 0 || array->shape[own] == 1) continue;
      if (setter && array->shape[own] != size)
        return INVALID(
            "%s has shape %s and %s has shape %s, which do not broadcast: counted from "
            "the last axis, sizes must be equal or 1.",
            setter->name, SHAPE(setter), array->name, SHAPE(array));
      setter = array, size = array->shape[own], here |= 1ull << n;
    }
    call->shape[axis] = size;
    int last = call->pattern_length - 1;
    if (last >= 0 && call->pattern[last] == here)
      call->merged[last] *= size;
    else if (here && last + 1 == BROADCAST_AXES)
      return UNAVAILABLE(
          "the arrays broadcast along more than %d separate runs of axes. Expand one "
          "of them first.",
          BROADCAST_AXES);
    else if (here)
      call->pattern[last + 1] = here, call->merged[call->pattern_length++] = size;
  }
  if (!call->pattern_length) call->pattern[0] = all, call->merged[call->pattern_length++] = 1;
  return 0;
}

static int match_shapes(Call* call) {
  static const int64_t zero = 0;
  const Entry* entry = call->entry;
  for (int n = 0; n < entry->axis_count; ++n) {
    const int64_t* size = entry->axes[n].fixed < 0 ? &zero : &entry->axes[n].fixed;
    call->axes[n] = sizes_of(size, 1, NULL);
  }
  call->inner = 1;
  if (entry->broadcasts) return broadcast(call);
  return entry->class_axis < 0 ? match_axes(call)
                               : match_classes(call, call->options[entry->class_axis].i);
}
