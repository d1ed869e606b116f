// Explains why a kernel on the CPU refused its data, as runtime/faults.py does.
#include <math.h>

static Value element_at(Type type, const char* at) {
  uint16_t half = item_size(type) == 2 ? *(uint16_t*)at : 0;
  switch (type) {
    case FLOAT64:
      return real(*(double*)at);
    case FLOAT32:
      return real(*(float*)at);
    case BFLOAT16:
      return real((union {
                    uint32_t bits;
                    float f;
                  }){(uint32_t)half << 16}
                      .f);
    case FLOAT16: {
      int exponent = half >> 10 & 31, fraction = half & 1023;
      double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                   : ldexp(fraction + 1024 * !!exponent, (exponent ?: 1) - 25);
      return real(half >> 15 ? -size : size);
    }
    case INT64:
      return integer(*(int64_t*)at);
    case INT32:
      return integer(*(int32_t*)at);
    case UINT32:
      return integer(*(uint32_t*)at);
    case INT16:
      return integer((int16_t)half);
    case UINT16:
      return integer(half);
    case INT8:
      return integer(*(int8_t*)at);
    default:
      return integer(*(uint8_t*)at);
  }
}

static Text element(const Array* array, int64_t position) {
  int64_t point[MOST_AXES], offset = 0;
  for (int axis = array->rank; axis--; position /= array->shape[axis])
    offset += (point[axis] = position % array->shape[axis]) * stride_of(array, axis);
  Text found = {""};
  append(&found, array->rank ? "%s[%s]" : "%s%s", array->name, listed(point, array->rank).text);
  Value value = element_at(array->type, array->data + offset * item_size(array->type));
  if (value.kind == REAL)
    append(&found, " is %.7g", value.number.f);
  else
    append(&found, " is %s", spelled(value).text);
  return found;
}

static int explain_loss(Call* call, int place, int64_t position) {
  const Array* array = call->inputs + place;
  int64_t classes = call->inputs->shape[call->class_axis], inner = call->inner;
  if (call->entry->inputs[place].probabilities) {
    int64_t row = position / classes, column = position % classes;
    return INVALID(
        "%s, but a probability must be from 0 to 1. For logits, use softmax_with_cross_entropy.",
        element(array, (row / inner * classes + column) * inner + row % inner).text);
  }
  Text allowed = {""};
  if (classes) append(&allowed, "from 0 to %" PRId64 ", or ", classes - 1);
  return INVALID(
      "%s, but %s has %" PRId64 " class%s, so a label must be %signore_index (%" PRId64 ").",
      element(array, position).text, call->inputs->name, classes, classes == 1 ? "" : "es",
      allowed.text, call->options[call->entry->ignore_index].i);
}

static int explain_index(Call* call, const Bound* bound, int64_t position) {
#define GUARD "Guard the read with te.if_then_else."
  if (!bound->target) return INVALID("the gradient function reads outside upstream. " GUARD);
  int64_t size = bound->axis < 0 ? formula_value(call, ~bound->axis) : call->axes[bound->axis].size;
  const Axis* named = bound->axis < 0 ? NULL : call->entry->axes + bound->axis;
  Text rule = {""};
  if (named && named->fixed < 0)
    append(&rule, "%s has %s = %" PRId64, bound->target, named->name, size);
  else
    append(&rule, "%s has an axis of size %" PRId64, bound->target, size);
  append(&rule, size ? ", so an index must be from 0 to %" PRId64 : ", so no index is valid",
         size - 1);
  if (bound->source < 0)
    return INVALID("the declaration reads outside %s: %s. " GUARD, bound->target, rule.text);
  Text found = element(call->inputs + bound->source, position);
  if (bound->direct) return INVALID("%s, but %s.", found.text, rule.text);
  return INVALID("%s, which gives an index outside %s: %s.", found.text, bound->target, rule.text);
}

static int explain_fault(Call* call, int64_t fault) {
  enum { CHECKS = 1 << 10 };
  int64_t number = (1ll << 62) - fault, position = number / CHECKS, check = number % CHECKS;
  if (call->entry->reduction >= 0) return explain_loss(call, check, position);
  return explain_index(call, call->kernel->variant->bounds + check, position);
}
