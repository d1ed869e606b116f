// Fills a kernel's arguments, and lays out the memory that the caller does not give.

enum { PIECE_ALIGNMENT = 256 };

// The `argument` points to it. It is filled with `count` copies of what is at `from`, or of `bits`.
typedef struct {
  Word* argument;
  int64_t offset, count, size;
  const void* from;
  uint64_t bits;
} Piece;

typedef struct {
  Piece* pieces;
  int count;
  __int128 bytes;
} Scratch;

static void reserve(Scratch* scratch, Piece piece, __int128 bytes) {
  piece.offset = scratch->bytes;
  scratch->pieces[scratch->count++] = piece;
  // One element more, as an empty array needs.
  scratch->bytes +=
      (min___int128(max___int128(bytes, 0), INT64_MAX) / PIECE_ALIGNMENT + 1) * PIECE_ALIGNMENT;
}

// In 16 bits, the number is 0 or 1.
static void reserve_copies(Scratch* scratch, Word* argument, Type type, int64_t count,
                           double number, const void* from) {
  union {
    float f;
    uint32_t bits;
  } single = {number};
  uint64_t bits = type == FLOAT64    ? (Word){.f = number}.i
                  : type == FLOAT32  ? single.bits
                  : type == BFLOAT16 ? single.bits >> 16
                                     : !!number * 0x3c00;
  reserve(scratch, (Piece){argument, 0, count, item_size(type), from, bits},
          count * item_size(type));
}

static int bind_sizes(Call* call, Word* arguments) {
  const Variant* variant = call->kernel->variant;
  bool described[call->entry->input_count];
  memset(described, 0, sizeof described);
  Layout layout;
  for (int n = 0; n < variant->parameter_count; ++n) {
    Parameter own = variant->parameters[n];
    if (own.role >= OF_STRIDE && !described[own.of]) TRY(describe(call, own.of, &layout));
    if (own.role >= OF_STRIDE) described[own.of] = true;
    arguments[n].i = own.role == OF_SIZE     ? call->axes[own.of].size
                     : own.role == OF_INNER  ? call->inner
                     : own.role == OF_OPTION ? call->options[own.of].i
                     : own.role == OF_STRIDE ? layout.strides[own.number]
                     : own.role == OF_RUN    ? layout.runs[own.number]
                     : own.role == OF_JUMP   ? layout.jumps[own.number]
                                             : 0;
  }
  for (int n = 0; n < call->entry->input_count; ++n)
    if (!described[n]) TRY(check_dense(call, call->inputs + n));
  return 0;
}

static void bind_input(const Call* call, int place, Word* argument, Scratch* scratch) {
  const Input* input = call->entry->inputs + place;
  Type type = call->kernel->variant->types[place];
  argument->i = (intptr_t)call->inputs[place].data;
  if (call->inputs[place].type || !type) return;
  int64_t count = call->axes[input->axes[0]].size;
  reserve_copies(scratch, argument, type, count, input->neutral == ONES ? 1 : 1.0 / (count ?: 1),
                 NULL);
}

// An upstream that is left out is ones, or among several, zeros.
static void bind_upstream(const Call* call, Parameter own, Word* argument, Scratch* scratch) {
  const Array* upstream = call->results + own.number;
  bool varies = upstream->type && !is_one_value(upstream),
       given = upstream->type || !call->entry->is_tuple;
  Type type = call->kernel->variant->results[own.number].upstream_type;
  if (own.role != OF_UPSTREAM)
    argument->i = own.role == OF_UPSTREAM_STEP ? varies : given;
  else if (varies)
    argument->i = (intptr_t)upstream->data;
  else
    reserve_copies(scratch, argument, type, UPSTREAM_REPEATS, given, upstream->data);
}

static void bind_arrays(const Call* call, Word* arguments, Scratch* scratch) {
  const Variant* variant = call->kernel->variant;
  bool differentiates = call->entry->differentiates;
  for (int n = 0; n < variant->parameter_count; ++n) {
    Parameter own = variant->parameters[n];
    Word* argument = arguments + n;
    if (own.role == OF_INPUT)
      bind_input(call, own.of, argument, scratch);
    else if (own.role <= OF_UPSTREAM_GIVEN && differentiates)
      bind_upstream(call, own, argument, scratch);
    else if (own.role == (is_reduced(call) ? OF_TOTAL : OF_RESULT) && !differentiates)
      argument->i = (intptr_t)call->results[own.number].data;
    else if (own.role == OF_GRADIENT)
      argument->i = (intptr_t)call->gradients[own.of].data;
    else if (own.role == OF_RESIDUAL)
      reserve(scratch, (Piece){argument}, call->values[own.number]);
    else if (own.role == OF_COMPUTES_RESIDUALS)
      argument->i = 1;
  }
}

static int lacks_memory(const Call* call) {
  return fail(call->entry, TVMOPS_OUT_OF_MEMORY,
              "there is not enough memory on %s for the kernel's "
              "working space.",
              device_name(call->device).text);
}
