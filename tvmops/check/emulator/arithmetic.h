// Conversions, and the tensor cores' instructions lane by lane. The tests compare their layouts
// with CuTe's.
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }

namespace emulator {
// What each thread has given to the instruction at which its warp waits.
static struct { const uint16_t* row; void* to; float* sums[2]; float a[8], b[4]; } given[MOST_THREADS];

template <bool TRANSPOSED> void hand_out_matrices() {
  auto lanes = given + threadIdx.x / WARP * WARP;
  for (int lane = 0; lane < WARP; ++lane)
    for (int half = 0; half < 8; ++half) {
      int across = lane / 4, along = lane % 4 * 2 + half % 2;
      const uint16_t* row = lanes[half / 2 * 8 + (TRANSPOSED ? along : across)].row;
      memcpy((char*)lanes[lane].to + 2 * half, row + (TRANSPOSED ? across : along), 2);
    }
}

// Tensor cores align the terms to the largest, and cut off both those and their sum. This keeps
// one bit more than float32 has, which is the least accurate way that has been reported.
static float truncated_sum(const double* terms, int count) {
  double largest = 0, plain = 0;
  for (int i = 0; i < count; ++i)
    plain += terms[i], largest = fabs(terms[i]) > largest ? fabs(terms[i]) : largest;
  if (!isfinite(plain) || !largest) return plain;
  double unit = __builtin_bit_cast(double, __builtin_bit_cast(int64_t, largest) >> 52 << 52) * 0x1p-24;
  double inverse = 1 / unit;
  int64_t units = 0;
  for (int i = 0; i < count; ++i) units += (int64_t)(terms[i] * inverse);
  float sum = units * unit;
  return isfinite(sum) && fabs(sum) > fabs(units * unit) ? nextafterf(sum, 0) : sum;
}

// A register holds `PACKED` neighbouring terms, and the instruction has 8 times as many.
template <int PACKED> void multiply_fragments() {
  auto lanes = given + threadIdx.x / WARP * WARP;
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < 8; ++column) {
      float& sum = lanes[row % 8 * 4 + column / 2].sums[row / 8][column % 2];
      double terms[8 * PACKED + 1];
      for (int k = 0; k < 8 * PACKED; ++k) {
        int lane = k / PACKED % 4, later = k / PACKED / 4, own = k % PACKED;
        terms[k] = (double)lanes[row % 8 * 4 + lane].a[(later * 2 + row / 8) * PACKED + own] *
                   lanes[column * 4 + lane].b[later * PACKED + own];
      }
      terms[8 * PACKED] = sum, sum = truncated_sum(terms, 8 * PACKED + 1);
    }
  trace(MATRIX, nullptr, 0, 0);
}

static void mma(float (*widened)(uint16_t), float* upper, float* lower, const uint32_t* a,
                const uint32_t* b) {
  auto& own = given[threadIdx.x];
  own.sums[0] = upper, own.sums[1] = lower;
  for (int i = 0; i < 8; ++i) own.a[i] = widened(a[i / 2] >> i % 2 * 16);
  for (int i = 0; i < 4; ++i) own.b[i] = widened(b[i / 2] >> i % 2 * 16);
  wait_for_warp(multiply_fragments<2>);
}
}  // namespace emulator

namespace tvmops {
inline void keep_order() {}
inline int64_t opaque(int64_t index) { return index; }
inline int64_t thread_again() { return threadIdx.x; }
inline float power_of_two(float x) { return exp2f(x); }
inline float normal_power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }
inline float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline float from_bfloat16(uint16_t bits);
inline uint16_t to_float16(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
inline uint16_t to_bfloat16(float x) {
  uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <bool TRANSPOSED> TVMOPS_TRACED void load_matrices(uint32_t* to, int from) {
  using namespace emulator;
  if (from % 16) fail(MISALIGNED);
  trace(SHARED, TVMOPS_SITE, from, 16);
  given[threadIdx.x].row = (const uint16_t*)touch(from, 16, false), given[threadIdx.x].to = to;
  wait_for_warp(hand_out_matrices<TRANSPOSED>);
}

#define TVMOPS_TENSOR_CORES(name)                                                            \
  inline void mma_##name(float* upper, float* lower, const uint32_t* a, const uint32_t* b) { \
    emulator::mma(from_##name, upper, lower, a, b);                                          \
  }                                                                                          \
  inline uint32_t pair_##name(float low, float high) {                                       \
    return to_##name(low) | (uint32_t)to_##name(high) << 16;                                 \
  }
TVMOPS_TENSOR_CORES(float16)
TVMOPS_TENSOR_CORES(bfloat16)

constexpr uint32_t TF32_BITS = 0xffffe000;  // The instruction ignores the others.
inline uint32_t to_tf32(float x) {
  return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & TF32_BITS;
}
inline void mma_tf32(float* upper, float* lower, const uint32_t* a, const uint32_t* b) {
  auto& own = emulator::given[threadIdx.x];
  own.sums[0] = upper, own.sums[1] = lower;
  for (int i = 0; i < 4; ++i) own.a[i] = __uint_as_float(a[i] & TF32_BITS);
  for (int i = 0; i < 2; ++i) own.b[i] = __uint_as_float(b[i] & TF32_BITS);
  emulator::wait_for_warp(emulator::multiply_fragments<1>);
}
}  // namespace tvmops

