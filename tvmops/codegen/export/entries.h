// All that an export's entries run, as one unit, so that none of it has a name outside.
// Each file uses those before it.
#include "tables.h"
#include "call.h"
#include "arrays.h"
#include "options.h"
#include "shapes.h"
#include "strides.h"
#include "choice.h"
#include "results.h"
#include "arguments.h"
#include "faults.h"
#include "threads.h"
#include "cpu.h"
#include "gpu.h"

typedef void* StreamOf(int device);

static void* own_stream(int device) { return tvmops_thread_1.stream; }

static int read_arrays(Call* call, const DLTensor* const* tensors) {
  const Entry* entry = call->entry;
  for (int n = 0; n < entry->input_count; ++n) {
    const Input* input = entry->inputs + n;
    TRY(read_array(call, call->inputs + n, input->name, *tensors++, input->optional));
    TRY(check_kind(call, input, call->inputs[n].type));
  }
  for (int n = 0; n < entry->result_count; ++n)
    TRY(read_array(call, call->results + n, entry->result_names[n], *tensors++,
                   entry->differentiates));
  for (int n = 0; n < entry->input_count; ++n) {
    const char* name = entry->differentiates ? entry->inputs[n].gradient_name : NULL;
    TRY(read_array(call, call->gradients + n, name, name ? *tensors++ : NULL, true));
  }
  return 0;
}

static int run_kernel(Call* call, StreamOf* stream_of) {
  const Variant* variant = call->kernel->variant;
  Word arguments[variant->parameter_count];
  __int128 values[variant->formula_count + 1];
  TRY(bind_sizes(call, arguments));
  variant->formulas(arguments, call->values = values);
  TRY(check_requirements(call));
  TRY(check_results(call));
  Piece pieces[variant->parameter_count];
  Scratch scratch = {pieces};
  bind_arrays(call, arguments, &scratch);
  if (call->device.device_type == kDLCPU) return run_on_cpu(call, arguments, &scratch);
  return run_on_gpu(call, arguments, &scratch, stream_of(call->device.device_id));
}

// `tensors` are the inputs, the results or upstreams, and any gradients.
static int invoke(const Entry* entry, const DLTensor* const* tensors, const Value* values,
                  StreamOf* stream_of) {
  Array inputs[entry->input_count], results[entry->result_count], gradients[entry->input_count];
  Word options[entry->option_count + 1];
  bool given[entry->option_count + 1];
  Sizes axes[entry->axis_count + 1];
  Call call = {entry, inputs, results, gradients, .options = options, .given = given, .axes = axes};
  TRY(read_arrays(&call, tensors));
  TRY(read_options(&call, values));
  TRY(match_shapes(&call));
  if (entry->differentiates) TRY(check_gradients(&call));
  TRY(call.device.device_type == kDLCPU ? choose_for_cpu(&call) : choose_for_gpu(&call));
  return run_kernel(&call, stream_of);
}

#include "ffi.h"
