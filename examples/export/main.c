// Calls an exported RMS norm and its gradient from C. docs/deploying.md has the commands.
#include <stdio.h>

#include "ops.h"

static DLTensor floats(float *data, int ndim, int64_t *shape) {
  return (DLTensor){data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape};
}

int main(void) {
  float x_data[2][2] = {{3, 4}, {1, -1}}, gain_data[2] = {1, 2}, y_data[2][2], d_gain_data[2];
  int64_t shape[] = {2, 2};
  DLTensor x = floats(*x_data, 2, shape), gain = floats(gain_data, 1, shape + 1);
  DLTensor y = floats(*y_data, 2, shape), d_gain = floats(d_gain_data, 1, shape + 1);

  // The upstream is left out, so it is ones. The gradient of x is not wanted.
  if (tvmops_rms_norm(&x, &gain, 1e-6, &y) ||
      tvmops_rms_norm_grad(&x, &gain, 1e-6, NULL, NULL, &d_gain)) {
    fprintf(stderr, "%s\n", tvmops_last_error());
    return 1;
  }
  printf("y[0] = %.3f %.3f\n", y_data[0][0], y_data[0][1]);
  printf("d_gain = %.3f %.3f\n", d_gain_data[0], d_gain_data[1]);

  if (tvmops_rms_norm(&x, &x, 1e-6, &y)) puts(tvmops_last_error());
  return 0;
}
