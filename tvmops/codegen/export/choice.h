// Picks a call's kernel, as a bundle does, or says what the nearest one lacks.

// The first thing in which a kernel does not fit. A later one is nearer.
typedef struct {
  enum { LEADER, INPUT_TYPE, COMBINATION, PATTERN, GRADIENT, UPSTREAM_TYPE, NOTHING } what;
  int place;
} Misfit;

// Tells whether the call's merged axes have places among the variant's, and gives those their
// sizes.
static bool place_pattern(const Call* call, const Variant* variant, Sizes* axes) {
  static const int64_t one = 1;
  int placed = 0;
  for (int n = 0; n < BROADCAST_AXES; ++n) {
    bool fits = placed < call->pattern_length && n < variant->pattern_length &&
                variant->pattern[n] == call->pattern[placed];
    if (axes) axes[n] = sizes_of(fits ? call->merged + placed : &one, 1, NULL);
    placed += fits;
  }
  return placed == call->pattern_length;
}

static bool is_alike(Type given, Type held) { return held && is_float(given) == is_float(held); }

static Misfit misfit(const Call* call, const Variant* variant) {
  const Entry* entry = call->entry;
  if (call->inputs[entry->leader].type != variant->types[entry->leader]) return (Misfit){LEADER};
  for (int n = 0; n < entry->input_count; ++n)
    if (call->inputs[n].type && call->inputs[n].type != variant->types[n])
      return is_alike(call->inputs[n].type, variant->types[n]) ? (Misfit){INPUT_TYPE, n}
                                                               : (Misfit){LEADER, 1};
  for (int n = 0; n < entry->input_count; ++n)
    if (!call->inputs[n].type && variant->types[n] && !entry->inputs[n].neutral)
      return (Misfit){COMBINATION};
  if (entry->option_count && memcmp(call->given, variant->given, entry->option_count))
    return (Misfit){COMBINATION};
  if (entry->broadcasts && !place_pattern(call, variant, NULL)) return (Misfit){PATTERN};
  for (int n = 0; n < entry->input_count && entry->differentiates; ++n)
    if (call->gradients[n].type && !variant->gradients[n]) return (Misfit){GRADIENT, n};
  for (int n = 0; n < entry->result_count && entry->differentiates; ++n) {
    const Result* result = variant->results + n;
    if (call->results[n].type && is_float(result->type) &&
        call->results[n].type != result->upstream_type)
      return (Misfit){UPSTREAM_TYPE, n};
  }
  return (Misfit){NOTHING};
}

static bool is_tuned_for(const Call* call, const Variant* variant, int chip) {
  const Entry* entry = call->entry;
  const Tuning* tuning = variant->tuning;
  for (int n = 0; n < entry->input_count; ++n)
    if (call->inputs[n].type != variant->types[n] ||
        !call->gradients[n].type == variant->gradients[n])
      return false;
  const Input* leader = entry->inputs + entry->leader;
  int count = entry->broadcasts ? call->pattern_length : leader->rank;
  int64_t rows = 1, classes = -1;
  for (int n = 0; n < count; ++n) {
    int64_t size = entry->broadcasts ? call->merged[n] : call->axes[leader->axes[n]].size;
    if (n && n == count - 1)
      classes = size;
    else
      rows *= size;
  }
  return variant->pattern_length == call->pattern_length && tuning->chip == chip &&
         tuning->classes == classes && tuning->strided == (count > 1 && call->inner != 1) &&
         tuning->fewest_rows <= rows && rows <= tuning->most_rows;
}

static int explain_misfit(Call* call, const Variant* nearest, Misfit found) {
  const Entry* entry = call->entry;
  const Array *leader = call->inputs + entry->leader, *array = call->inputs + found.place;
  const char* lead = types[leader->type].name;
  Text more = {""};
  if (found.what == LEADER && !found.place) {
    bool held[TYPES] = {0};
    for (int n = 0; n < entry->kernel_count; ++n)
      held[entry->kernels[n].variant->types[entry->leader]] = true;
    for (Type type = FLOAT32; type < TYPES; ++type)
      if (held[type]) append(&more, "%s%s", *more.text ? ", " : "", types[type].name);
    return UNAVAILABLE(
        "%s is %s, but the library has no kernel for that. Convert it to a type that it "
        "has (%s), or export with `--dtype %s`.",
        leader->name, lead, more.text, lead);
  }
  switch (found.what) {
    case INPUT_TYPE:
      if (!entry->inputs[found.place].neutral)
        append(&more, ", or export with `--with %s:%s`", array->name, types[array->type].name);
      return UNAVAILABLE(
          "%s is %s, but with %s %s the library has no kernel for that. Convert it to %s%s.",
          array->name, types[array->type].name, lead, leader->name,
          types[nearest->types[found.place]].name, more.text);
    case PATTERN:
      return UNAVAILABLE(
          "no kernel is for arrays that broadcast in this way. %s must have the result's "
          "shape, in at most eight axes: pass a dense copy of that shape.",
          call->inputs->name);
    case GRADIENT:
      return UNAVAILABLE("its declaration does not provide the gradient of %s.", array->name);
    case UPSTREAM_TYPE:
      array = call->results + found.place;
      return INVALID("%s is %s, but must be %s.", array->name, types[array->type].name,
                     types[nearest->results[found.place].upstream_type].name);
    default:
      return UNAVAILABLE("its declaration refuses these inputs and options together.");
  }
}

static int choose(Call* call, int target, int chip) {
  const Entry* entry = call->entry;
  const Variant* nearest = NULL;
  Misfit best = {LEADER};
  for (const Kernel* kernel = entry->kernels; kernel < entry->kernels + entry->kernel_count;
       ++kernel) {
    const Variant* variant = kernel->variant;
    if (kernel->target != target || (variant->tuning && !is_tuned_for(call, variant, chip)))
      continue;
    Misfit own = misfit(call, variant);
    if (own.what == NOTHING) {
      if (entry->broadcasts) place_pattern(call, variant, call->axes);
      return call->kernel = kernel, 0;
    }
    if (own.what > best.what || (own.what == best.what && own.place > best.place))
      best = own, nearest = variant;
  }
  return explain_misfit(call, nearest, best);
}
