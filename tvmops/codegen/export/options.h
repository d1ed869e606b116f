// Checks a call's run-time options, and puts them as a kernel takes them.

typedef struct {
  enum { NONE, INTEGER, REAL, TRUTH, WORDS, SOMETHING_ELSE } kind;
  Word number;
  const char* text;
  size_t length;
} Value;

static Value integer(int64_t number) { return (Value){INTEGER, {.i = number}}; }
static Value real(double number) { return (Value){REAL, {.f = number}}; }
static Value truth(int holds) { return (Value){TRUTH, {.i = !!holds}}; }
static Value words(const char* text) {
  return (Value){text ? WORDS : NONE, {0}, text, text ? strlen(text) : 0};
}

static Text spelled(Value value) {
  Text found = {""};
  if (value.kind == INTEGER)
    append(&found, "%" PRId64, value.number.i);
  else if (value.kind == REAL)
    append(&found, "%.15g", value.number.f);
  else if (value.kind == TRUTH)
    append(&found, value.number.i ? "True" : "False");
  else if (value.kind == WORDS)
    append(&found, "\"%.*s\"", (int)min_int64_t(value.length, 80), value.text);
  else
    append(&found, value.kind == NONE ? "None" : "an array or another object");
  if (value.kind == REAL && !strpbrk(found.text, ".en")) append(&found, ".0");
  return found;
}

static int read_option(Call* call, const Option* option, Value value, Word* passed) {
  static const char* const reductions[] = {"none", "sum", "mean"};
  const char* expected = "an integer";
  *passed = value.number;
  if (value.kind == NONE && option->optional) return *passed = option->unset, 0;
  if (option->kind == IS_REDUCTION) {
    for (passed->i = 0; passed->i < 3 && value.kind == WORDS; ++passed->i) {
      const char* name = reductions[passed->i];
      if (value.length == strlen(name) && !memcmp(value.text, name, value.length)) return 0;
    }
    expected = "\"none\", \"sum\" or \"mean\"";
  } else if (option->kind == IS_BOOL) {
    if (!value.number.i) *passed = option->unset;
    if ((value.kind == TRUTH || value.kind == INTEGER) && !(value.number.i >> 1)) return 0;
    expected = "True or False";
  } else if (option->kind == IS_FLOAT) {
    if (value.kind == INTEGER) passed->f = value.number.i;
    bool is_number = value.kind == INTEGER || value.kind == REAL;
    if (is_number && passed->f >= option->low && passed->f <= option->high) return 0;
    if (!__builtin_isinf(option->low) || !__builtin_isinf(option->high))
      return INVALID("%s is %s, but must be a number from %g to %g.", option->name,
                     spelled(value).text, option->low, option->high);
    expected = "a number";
  } else if (value.kind == INTEGER) {
    return 0;
  }
  return INVALID("%s is %s, but must be %s.", option->name, spelled(value).text, expected);
}

static Value as_passed(const Call* call, int place) {
  return (Value){call->entry->options[place].kind == IS_FLOAT ? REAL : INTEGER,
                 call->options[place]};
}

static int read_options(Call* call, const Value* values) {
  const Option* options = call->entry->options;
  for (int n = 0; n < call->entry->option_count; ++n) {
    TRY(read_option(call, options + n, values[n], call->options + n));
    call->given[n] = options[n].is_switch && values[n].kind != NONE;
  }
  for (int n = 0; n < call->entry->option_count; ++n) {
    int other = options[n].at_most;
    if (other >= 0 && call->options[n].f > call->options[other].f)
      return INVALID("%s is %s, but must be at most %s (%s).", options[n].name,
                     spelled(as_passed(call, n)).text, options[other].name,
                     spelled(as_passed(call, other)).text);
  }
  return 0;
}
