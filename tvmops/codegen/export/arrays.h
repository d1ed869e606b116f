// Reads a caller's tensors, and trusts nothing in them but the memory that they describe.

static const struct {
  const char* name;
  uint8_t code, bits;
} types[TYPES] = {
    [ABSENT] = {"None"},
    [BOOL] = {"bool", kDLBool, 8},
    [FLOAT32] = {"float32", kDLFloat, 32},
    [FLOAT64] = {"float64", kDLFloat, 64},
    [FLOAT16] = {"float16", kDLFloat, 16},
    [BFLOAT16] = {"bfloat16", kDLBfloat, 16},
    [INT64] = {"int64", kDLInt, 64},
    [UINT64] = {"uint64", kDLUInt, 64},
    [INT32] = {"int32", kDLInt, 32},
    [UINT32] = {"uint32", kDLUInt, 32},
    [INT16] = {"int16", kDLInt, 16},
    [UINT16] = {"uint16", kDLUInt, 16},
    [INT8] = {"int8", kDLInt, 8},
    [UINT8] = {"uint8", kDLUInt, 8},
};
static const int64_t MOST_ELEMENTS = 1ll << 59;  // So their bytes fit in 63 bits.
// On the CPU an index that is out of range reads element 0 instead, so an empty array needs one.
static const _Alignas(64) char nothing[64];

static bool is_float(Type type) { return type >= FLOAT32 && type <= BFLOAT16; }
static int64_t item_size(Type type) { return types[type].bits / 8; }

static int64_t product(const int64_t* sizes, int count) {
  int64_t total = 1;
  while (count--) total *= sizes[count];
  return total;
}

static bool same_sizes(const int64_t* a, int count, const int64_t* b, int other_count) {
  return count == other_count && (!count || !memcmp(a, b, count * sizeof *a));
}

static int64_t stride_of(const Array* array, int axis) {
  return array->strides ? array->strides[axis]
                        : product(array->shape + axis + 1, array->rank - axis - 1);
}

static Text device_name(DLDevice device) {
  Text name = {""};
  append(&name, device.device_type == kDLCPU ? "the CPU" : "GPU %d", device.device_id);
  return name;
}

static int read_device(Call* call, const Array* array, const DLTensor* tensor) {
  int type;  // It may be no value of the enum.
  memcpy(&type, &tensor->device.device_type, sizeof type);
  DLDevice device = {kDLCPU, 0};
  if (type == kDLCUDA || type == kDLCUDAManaged)
    device = (DLDevice){kDLCUDA, tensor->device.device_id};
  else if (type != kDLCPU && type != kDLCUDAHost)
    return INVALID("%s is on a device of DLPack's type %d, but must be on the CPU or on CUDA.",
                   array->name, type);
  if (!call->first) call->first = array, call->device = device;
  if (device.device_type != call->device.device_type || device.device_id != call->device.device_id)
    return INVALID("%s is on %s, but %s is on %s. Move all the arrays to one device.", array->name,
                   device_name(device).text, call->first->name, device_name(call->device).text);
  return 0;
}

static int read_shape(Call* call, Array* array, const DLTensor* tensor) {
  if (tensor->ndim < 0 || tensor->ndim > MOST_AXES)
    return INVALID("%s has %d axes, but may have from 0 to %d.", array->name, tensor->ndim,
                   MOST_AXES);
  if (tensor->ndim && !tensor->shape) return INVALID("%s has axes, but a null shape.", array->name);
  array->rank = tensor->ndim, array->shape = tensor->shape;
  __int128 most = 1;
  for (int axis = 0; axis < array->rank; ++axis)
    if (array->shape[axis] < 0 || (most *= array->shape[axis] ?: 1) > MOST_ELEMENTS)
      return INVALID("%s has shape %s, which no array can have.", array->name, SHAPE(array));
  array->count = product(array->shape, array->rank);
  return 0;
}

static int read_memory(Call* call, Array* array, const DLTensor* tensor) {
  if (!array->count) {
    array->data = call->device.device_type == kDLCPU ? (char*)nothing : NULL;
    return 0;
  }
  uintptr_t start = (uintptr_t)tensor->data + tensor->byte_offset, size = item_size(array->type);
  if (!tensor->data)
    return INVALID("%s has shape %s, but its data is null.", array->name, SHAPE(array));
  if (start % size)
    return INVALID("%s is misaligned: its address must be a multiple of %d.", array->name,
                   (int)size);
  __int128 below = 0, above = 1, dense = 1;
  for (int axis = array->rank; axis--; dense *= array->shape[axis]) {
    __int128 stride = tensor->strides ? tensor->strides[axis] : dense;
    if (array->shape[axis] > 1 && stride != dense) array->strides = tensor->strides;
    *(stride < 0 ? &below : &above) += stride * (array->shape[axis] - 1);
  }
  if (above - below > MOST_ELEMENTS || start + below * size < 0 ||
      start + above * size > UINTPTR_MAX)
    return INVALID("%s has strides or an offset that lead outside all memory.", array->name);
  array->data = (char*)start, array->low = start + below * size, array->high = start + above * size;
  return 0;
}

static int read_array(Call* call, Array* array, const char* name, const DLTensor* tensor,
                      bool optional) {
  *array = (Array){name};
  if (!tensor)
    return optional ? 0 : INVALID("%s is missing. The call is %s.", name, call->entry->usage);
  DLDataType dtype = tensor->dtype;
  for (Type type = FLOAT32; type < TYPES && !array->type; ++type)
    if (types[type].code == dtype.code && types[type].bits == dtype.bits) array->type = type;
  if (!array->type || dtype.lanes != 1)
    return INVALID(
        "%s has a type that no kernel reads: DLPack's code %d, with %d bits and %d lanes.", name,
        dtype.code, dtype.bits, dtype.lanes);
  TRY(read_device(call, array, tensor));
  TRY(read_shape(call, array, tensor));
  return read_memory(call, array, tensor);
}

static int check_kind(Call* call, const Input* input, Type type) {
#define FLOATS "float32, float64, float16 or bfloat16"
  const struct {
    bool fits;
    const char* expected;
  } kinds[] = {
      [HOLDS_FLOAT] = {is_float(type), FLOATS},
      [HOLDS_INT] = {type >= INT64 && type != UINT64, "integers other than uint64"},
      [HOLDS_BOOL] = {type == BOOL, "bool"},
      [HOLDS_LABELS] = {type == INT64 || is_float(type), "int64, or " FLOATS},
      [HOLDS_MASK] = {type == BOOL || is_float(type), "bool, " FLOATS},
  };
  if (!type || kinds[input->kind].fits) return 0;
  return INVALID("%s is %s, but must be %s.", input->name, types[type].name,
                 kinds[input->kind].expected);
}

static int check_dense(Call* call, const Array* array) {
  if (!array->strides) return 0;
  return INVALID("%s has shape %s and strides %s, but must be dense, in row-major order.",
                 array->name, SHAPE(array), as_tuple(array->strides, array->rank).text);
}
