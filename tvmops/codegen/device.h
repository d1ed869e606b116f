// The primitives that generated CUDA kernels call. With TVMOPS_EMULATED, the headers of
// check/emulator/ stand in for the hardware.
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
TVMOPS_INLINE float normal_power_of_two(float x) {  // One instruction in place of four.
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TVMOPS_INLINE void keep_order() { __syncwarp(); }  // No access to memory is moved past it.
// The compiler cannot tell that these two give what it already has.
TVMOPS_INLINE int64_t opaque(int64_t index) {
  asm volatile("" : "+l"(index));
  return index;
}
TVMOPS_INLINE int64_t thread_again() {
  unsigned number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number & 1023;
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
template <int BYTES> struct Word;
template <> struct Word<1> { using Type = uint8_t; };
template <> struct Word<2> { using Type = uint16_t; };
template <> struct Word<4> { using Type = uint32_t; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };
struct Load {
  template <int BYTES, class W = typename Word<BYTES>::Type>
  static TVMOPS_INLINE void word(void* to, const void* from) { *(W*)to = __ldca((const W*)from); }
};
struct Store {
  template <int BYTES, class W = typename Word<BYTES>::Type>
  static TVMOPS_INLINE void word(void* to, const void* from) { __stcs((W*)to, *(const W*)from); }
};
struct Move {
  template <int BYTES, class W = typename Word<BYTES>::Type>
  static TVMOPS_INLINE void word(void* to, const void* from) { *(W*)to = *(const W*)from; }
};
TVMOPS_INLINE char* shared_at(int offset, int bytes, bool writes) {
  extern __shared__ uint4 rows[];
  return (char*)rows + offset;
}
TVMOPS_INLINE uint32_t shared_address(int offset) {
  return (uint32_t)__cvta_generic_to_shared(shared_at(0, 0, false)) + offset;
}

// Starts to fill 16 bytes of shared memory: `bytes` from an aligned address, and then zeros.
TVMOPS_INLINE void copy_async(int to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}
TVMOPS_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until only this thread's `LATER` last commits may be unfinished.
template <int LATER> TVMOPS_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(LATER) : "memory");
}

// Four matrices of 8 by 8 halves. Lane i gives the place of row i % 8 of matrix i / 8.
template <bool TRANSPOSED> TVMOPS_INLINE void load_matrices(uint32_t* to, int from) {
#define TVMOPS_LDMATRIX(how)                                                          \
  asm volatile("ldmatrix.sync.aligned.x4" how ".m8n8.shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(from)))
  if (TRANSPOSED) TVMOPS_LDMATRIX(".trans");
  else TVMOPS_LDMATRIX("");
}

// `mma` adds a product of 16 by 16 and 16 by 8 to a lane's two sums in each of two rows. `pair`
// rounds two neighbours of an operand into one register.
#define TVMOPS_TENSOR_CORES(name, type)                                                           \
  TVMOPS_INLINE void mma_##name(float* upper, float* lower, const uint32_t* a, const uint32_t* b) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                   \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                          \
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));             \
  }                                                                                               \
  TVMOPS_INLINE uint32_t pair_##name(float low, float high) {                                     \
    uint32_t bits;                                                                                \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));                  \
    return bits;                                                                                  \
  }
TVMOPS_TENSOR_CORES(float16, "f16")
TVMOPS_TENSOR_CORES(bfloat16, "bf16")

// The same for 16 by 8 and 8 by 8, in TF32.
TVMOPS_INLINE void mma_tf32(float* upper, float* lower, const uint32_t* a, const uint32_t* b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
TVMOPS_INLINE uint32_t to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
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
TVMOPS_INLINE bool any_thread(bool test) { return __syncthreads_or(test); }  // A barrier too.
template <class T> TVMOPS_INLINE T from_lane(T value, int lane) {
  return __shfl_sync(0xffffffff, value, lane);
}

TVMOPS_INLINE void mma_tf32_by_float16(float* upper, float* lower, const uint32_t* a, uint32_t pair) {
  uint32_t b[2] = {__float_as_uint(from_float16(pair)), __float_as_uint(from_float16(pair >> 16))};
  mma_tf32(upper, lower, a, b);
}

// Rounding the product costs exp a relative 6e-8 for each unit of x: 7e-6 at the very most.
TVMOPS_INLINE float exp(float x) { return power_of_two(x * 1.44269504f); }
TVMOPS_INLINE double exp(double x) { return ::exp(x); }
// This gives 0 in place of a subnormal float.
TVMOPS_INLINE float normal_exp(float x) { return normal_power_of_two(x * 1.44269504f); }
TVMOPS_INLINE double normal_exp(double x) { return ::exp(x); }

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

TVMOPS_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
TVMOPS_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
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

// The bytes in each access to N elements.
template <int N, class T> constexpr int WORD_OF = N * sizeof(T) < WORD ? N * sizeof(T) : WORD;

template <class How, int N, class T> TVMOPS_INLINE void copy(T* to, const T* from, bool aligned) {
  constexpr int BYTES = WORD_OF<N, T>;
  if (N > 1 && aligned) {
#pragma unroll
    for (int i = 0; i < N; i += BYTES / sizeof(T)) How::template word<BYTES>(to + i, from + i);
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
  copy<Load, N>(held, from, (uintptr_t)from % WORD_OF<N, T> == 0);
}
template <int N, class T> TVMOPS_INLINE void store(T* to, const T* held) {
  copy<Store, N>(to, held, (uintptr_t)to % WORD_OF<N, T> == 0);
}
template <int N, class T> TVMOPS_INLINE void keep(const T* held, int offset) {
  constexpr int BYTES = WORD_OF<N, T>;
#pragma unroll
  for (int i = 0; i < N; i += BYTES / sizeof(T))
    Move::word<BYTES>(shared_at(offset + i * (int)sizeof(T), BYTES, true), held + i);
}
template <int N, class T> TVMOPS_INLINE void recall(T* held, int offset) {
  constexpr int BYTES = WORD_OF<N, T>;
#pragma unroll
  for (int i = 0; i < N; i += BYTES / sizeof(T))
    Move::word<BYTES>(held + i, shared_at(offset + i * (int)sizeof(T), BYTES, false));
}

// The place of byte `own + fixed` in lines of LINE bytes, such that the same word of 8 lines lies
// in 8 sets of banks. The two have no bit in common, so most of a constant `fixed` is just added.
template <int LINE> TVMOPS_INLINE int swizzled(int own, int fixed) {
  constexpr int TURN = LINE < 128 ? 8 : LINE / WORD, BITS = (LINE < 128 ? LINE : 128) - WORD;
  own ^= (unsigned)own / TURN & BITS;
  fixed ^= (unsigned)fixed / TURN & BITS;
  return (own ^ (fixed & BITS)) + (fixed & ~BITS);
}

struct Add { template <class T> static TVMOPS_INLINE T of(T a, T b) { return a + b; } };
struct Mul { template <class T> static TVMOPS_INLINE T of(T a, T b) { return a * b; } };
struct Max { template <class T> static TVMOPS_INLINE T of(T a, T b) { return max(a, b); } };
struct Min { template <class T> static TVMOPS_INLINE T of(T a, T b) { return min(a, b); } };

// Combines the lanes that are multiples of `apart` from each other, in each run of `lanes`.
template <class Op, class T> TVMOPS_INLINE T over_lanes(T value, int lanes, int apart = 1) {
  for (int step = lanes / 2; step >= apart; step /= 2)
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
  value = over_lanes<Op>(value, WARP, teams);
  T* of_warp = (T*)of_warps_and_teams() + (threadIdx.x & (teams - 1));
  __syncthreads();  // The last call's readers have finished.
  if (threadIdx.x % WARP < teams) of_warp[threadIdx.x / WARP * teams] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / WARP; ++warp) value = Op::of(value, of_warp[warp * teams]);
  return value;
}
}  // namespace tvmops
