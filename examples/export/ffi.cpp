// Loads an exported RMS norm at run time, with tvm-ffi. docs/deploying.md has the commands.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cstdio>

namespace ffi = tvm::ffi;

static DLTensor floats(float* data, int ndim, int64_t* shape) {
  return {data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape};
}

int main() {
  ffi::Module library = ffi::Module::LoadFromFile("./ops.so");
  ffi::Function rms_norm = library->GetFunction("rms_norm").value();

  float x_data[2][2] = {{3, 4}, {1, -1}}, gain_data[2] = {1, 2}, y_data[2][2];
  int64_t shape[] = {2, 2};
  DLTensor x = floats(*x_data, 2, shape), gain = floats(gain_data, 1, shape + 1);
  DLTensor y = floats(*y_data, 2, shape);

  rms_norm(&x, &gain, 1e-6, &y);
  std::printf("y[0] = %.3f %.3f\n", y_data[0][0], y_data[0][1]);

  try {
    rms_norm(&x, &x, 1e-6, &y);
  } catch (const ffi::Error& error) {
    std::printf("%s: %s\n", error.kind().c_str(), error.message().c_str());
  }
}
