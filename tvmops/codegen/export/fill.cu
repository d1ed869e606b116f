// Writes `count` copies of an element of `size` bytes: the one at `from`, or else the low ones of
// `bits`.
extern "C" __global__ void fill(char* to, long long count, long long size, const char* from,
                                long long bits) {
  long long n = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  for (int byte = 0; byte < size && n < count; ++byte)
    to[n * size + byte] = from ? from[byte] : bits >> 8 * byte;
}
