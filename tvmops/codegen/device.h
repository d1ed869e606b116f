// The primitives that generated CUDA kernels call. With TVMOPS_EMULATED, check/emulator.h stands
// in for the hardware.
#include <math.h>
#include <stdint.h>

#ifndef TVMOPS_EMULATED
#include <math_constants.h>
#define TVMOPS_INLINE __device__ __forceinline__

namespace tvmops {
TVMOPS_INLINE float power_of_two(float x) {  // Within 2 units in the last place.
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
TVMOPS_INLINE float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
TVMOPS_INLINE float from_float16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
TVMOPS_INLINE uint16_t to_float16(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
TVMOPS_INLINE uint16_t to_bfloat16(float x) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
// nvcc splits a plain 16-byte access to share code with the narrow path beside it, but not these.
// Results are marked as streaming, so that they do not push a row that is read twice out of L2.
struct Load {
  static TVMOPS_INLINE void word(void* to, const void* from) {
    *(uint4*)to = __ldca((const uint4*)from);
  }
};
struct Store {
  static TVMOPS_INLINE void word(void* to, const void* from) {
    __stcs((uint4*)to, *(const uint4*)from);
  }
};
struct Move {
  static TVMOPS_INLINE void word(void* to, const void* from) {
    *(uint4*)to = *(const uint4*)from;
  }
};
TVMOPS_INLINE char* shared_at(int offset, int) {
  extern __shared__ uint4 rows[];
  return (char*)rows + offset;
}
}  // namespace tvmops
#endif

using uchar = unsigned char;  // TVM's name for a byte.

namespace tvmops {
constexpr int WARP = 32, WORD = 16;

TVMOPS_INLINE int64_t thread() { return threadIdx.x; }
TVMOPS_INLINE int64_t threads() { return blockDim.x; }
TVMOPS_INLINE int64_t block() { return blockIdx.x; }
TVMOPS_INLINE void barrier() { __syncthreads(); }

// Rounding the product costs exp a relative 6e-8 for each unit of x: 7e-6 at the very most.
TVMOPS_INLINE float exp(float x) { return power_of_two(x * 1.44269504f); }
TVMOPS_INLINE double exp(double x) { return ::exp(x); }

#define TVMOPS_UNARY(name)                                     \
  TVMOPS_INLINE float name(float x) { return ::name##f(x); }   \
  TVMOPS_INLINE double name(double x) { return ::name(x); }
#define TVMOPS_BINARY(name)                                                \
  TVMOPS_INLINE float name(float x, float y) { return ::name##f(x, y); }   \
  TVMOPS_INLINE double name(double x, double y) { return ::name(x, y); }
TVMOPS_UNARY(expm1) TVMOPS_UNARY(exp2) TVMOPS_UNARY(exp10) TVMOPS_UNARY(log)
TVMOPS_UNARY(log1p) TVMOPS_UNARY(log2) TVMOPS_UNARY(log10) TVMOPS_UNARY(sqrt)
TVMOPS_UNARY(erf) TVMOPS_UNARY(sin) TVMOPS_UNARY(cos) TVMOPS_UNARY(tan)
TVMOPS_UNARY(asin) TVMOPS_UNARY(acos) TVMOPS_UNARY(atan) TVMOPS_UNARY(sinh)
TVMOPS_UNARY(cosh) TVMOPS_UNARY(tanh) TVMOPS_UNARY(asinh) TVMOPS_UNARY(acosh)
TVMOPS_UNARY(atanh) TVMOPS_UNARY(floor) TVMOPS_UNARY(ceil) TVMOPS_UNARY(trunc)
TVMOPS_UNARY(fabs) TVMOPS_UNARY(rint)
TVMOPS_BINARY(atan2) TVMOPS_BINARY(hypot) TVMOPS_BINARY(fmod)
TVMOPS_BINARY(copysign) TVMOPS_BINARY(nextafter)

template <class T> TVMOPS_INLINE T abs(T x) { return fabs(x); }
template <class T> TVMOPS_INLINE T round(T x) { return rint(x); }  // Ties go to the even number.
template <class T> TVMOPS_INLINE T rsqrt(T x) { return 1 / sqrt(x); }

// The exponent is most often a constant, and then only one of the three ways is compiled.
template <class T> TVMOPS_INLINE T pow(T x, T y) {
  if (y == 2) return x * x;
  if (y == 3) return x * x * x;
  return sizeof(T) == sizeof(float) ? (T)::powf(x, y) : (T)::pow((double)x, (double)y);
}

// Unlike CUDA's own, these keep NaN.
template <class T> TVMOPS_INLINE T max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> TVMOPS_INLINE T min(T a, T b) { return a < b || a != a ? a : b; }

TVMOPS_INLINE float from_bfloat16(uint16_t bits) { return __uint_as_float((uint32_t)bits << 16); }

template <class T> TVMOPS_INLINE int until_aligned(const T* at) {
  return -(uintptr_t)at % WORD / sizeof(T);
}

template <class How, int N, class T> TVMOPS_INLINE void copy(T* to, const T* from, bool aligned) {
  if (N * sizeof(T) % WORD == 0 && aligned) {
#pragma unroll
    for (int i = 0; i < N; i += WORD / sizeof(T)) How::word(to + i, from + i);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = from[i];
  }
}

// Chunks are aligned in a kernel's first input. Another array may be a view that is not.
template <int N, class T> TVMOPS_INLINE void load_aligned(T* held, const T* from) {
  copy<Load, N>(held, from, true);
}
template <int N, class T> TVMOPS_INLINE void load(T* held, const T* from) {
  copy<Load, N>(held, from, !until_aligned(from));
}
template <int N, class T> TVMOPS_INLINE void store(T* to, const T* held) {
  copy<Store, N>(to, held, !until_aligned(to));
}
template <int N, class T> TVMOPS_INLINE void keep(const T* held, int offset) {
  copy<Move, N>((T*)shared_at(offset, N * sizeof(T)), held, true);
}
template <int N, class T> TVMOPS_INLINE void recall(T* held, int offset) {
  copy<Move, N>(held, (const T*)shared_at(offset, N * sizeof(T)), true);
}

struct Add { template <class T> static TVMOPS_INLINE T of(T a, T b) { return a + b; } };
struct Mul { template <class T> static TVMOPS_INLINE T of(T a, T b) { return a * b; } };
struct Max { template <class T> static TVMOPS_INLINE T of(T a, T b) { return max(a, b); } };
struct Min { template <class T> static TVMOPS_INLINE T of(T a, T b) { return min(a, b); } };

template <class Op, class T> TVMOPS_INLINE T over_lanes(T value, int lanes) {
  for (int step = lanes / 2; step; step /= 2)
    value = Op::of(value, __shfl_xor_sync(0xffffffff, value, step));
  return value;
}

// Gives each thread the result over its team: `team` neighbours, a power of two. Every thread of
// the block must call it.
template <class Op, class T> TVMOPS_INLINE T over_team(T value, int team) {
  if (team <= WARP) return over_lanes<Op>(value, team);
  __shared__ T of_warp[WARP];
  int warp = threadIdx.x / WARP, warps = team / WARP;
  value = over_lanes<Op>(value, WARP);
  __syncthreads();  // The last call's readers have finished.
  if (threadIdx.x % WARP == 0) of_warp[warp] = value;
  __syncthreads();
  return over_lanes<Op>(of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))], warps);
}

TVMOPS_INLINE void* of_warps_and_teams() {
  __shared__ double room[16 * 16];
  return room;
}

// The same where thread i is in team i % teams. A block has up to 16 warps, and either up to 16
// teams or one for each thread.
template <class Op, class T> TVMOPS_INLINE T over_interleaved_team(T value, int teams) {
  if (teams == blockDim.x) return value;
  for (int step = WARP / 2; step >= teams; step /= 2)
    value = Op::of(value, __shfl_xor_sync(0xffffffff, value, step));
  T* of_warp = (T*)of_warps_and_teams() + (threadIdx.x & (teams - 1));
  __syncthreads();  // The last call's readers have finished.
  if (threadIdx.x % WARP < teams) of_warp[threadIdx.x / WARP * teams] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / WARP; ++warp) value = Op::of(value, of_warp[warp * teams]);
  return value;
}
}  // namespace tvmops
