// The entries of TVM's calling convention. They link nothing of TVM, but find what its caller has
// loaded.
#include <tvm/ffi/c_api.h>

static void* ffi_function(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  void* library = found ? NULL : dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : found;
}

static void* ffi_stream(int device) {
  static _Atomic(void* (*)(int32_t, int32_t)) current;
  if (!current) current = ffi_function("TVMFFIEnvGetStream");
  return current ? current(kDLCUDA, device) : NULL;
}

static Value ffi_value(const TVMFFIAny* given) {
  switch (given->type_index) {
    case kTVMFFINone:
      return (Value){NONE};
    case kTVMFFIInt:
      return integer(given->v_int64);
    case kTVMFFIBool:
      return truth(given->v_int64 != 0);
    case kTVMFFIFloat:
      return real(given->v_float64);
    case kTVMFFIRawStr:
      return words(given->v_c_str);
    case kTVMFFISmallStr:
      return (Value){WORDS, {0}, given->v_bytes, min_int64_t(given->small_str_len, 7)};
    case kTVMFFIStr: {
      const TVMFFIByteArray* text = (const TVMFFIByteArray*)(given->v_obj + 1);
      return given->v_obj ? (Value){WORDS, {0}, text->data, text->size} : (Value){NONE};
    }
    default:
      return (Value){SOMETHING_ELSE};
  }
}

static int unpack_and_invoke(const Entry* entry, const TVMFFIAny* given, int count) {
  int arrays = entry->input_count + entry->result_count + entry->gradient_count;
  if (count != arrays + entry->option_count)
    return fail(entry, TVMOPS_INVALID_ARGUMENT,
                "it takes %d arguments, but is given %d. The call is %s.",
                arrays + entry->option_count, count, entry->usage);
  const DLTensor* tensors[arrays];
  Value values[entry->option_count + 1];
  for (int n = 0; n < entry->option_count; ++n)
    values[n] = ffi_value(given + entry->input_count + n);
  for (int n = 0; n < arrays; ++n) {
    const TVMFFIAny* own = given + n + (n < entry->input_count ? 0 : entry->option_count);
    if (own->type_index == kTVMFFINone)
      tensors[n] = NULL;
    else if (own->type_index == kTVMFFIDLTensorPtr)
      tensors[n] = own->v_ptr;
    else if (own->type_index == kTVMFFITensor)
      tensors[n] = own->v_obj ? (DLTensor*)(own->v_obj + 1) : NULL;
    else
      return fail(
          entry, TVMOPS_INVALID_ARGUMENT,
          "argument %d of %d is %s, but must be an array. The call is %s.", (int)(own - given) + 1,
          count, ffi_value(own).kind == SOMETHING_ELSE ? "an object" : spelled(ffi_value(own)).text,
          entry->usage);
  }
  return invoke(entry, tensors, values, ffi_stream);
}

static int invoke_for_ffi(const Entry* entry, const TVMFFIAny* given, int count,
                          TVMFFIAny* result) {
  static const char* const kinds[] = {
      [TVMOPS_INVALID_ARGUMENT] = "ValueError",
      [TVMOPS_UNAVAILABLE] = "RuntimeError",
      [TVMOPS_OUT_OF_MEMORY] = "MemoryError",
  };
  int status = unpack_and_invoke(entry, given, count);
  if (!status) return *result = (TVMFFIAny){kTVMFFINone}, 0;
  void (*raise)(const char*, const char*) = ffi_function("TVMFFIErrorSetRaisedFromCStr");
  if (raise) raise(kinds[status], tvmops_last_error());
  return -1;
}
