// What nvcc declares in every .cu file, for g++. Types, bf16 arithmetic and the runtime's
// declarations come from the real toolkit.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <math.h>

#include <bit>
#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "tests/emulator/warp_intrinsics.h"

#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(count)

// Static shared memory could be neither poisoned nor guarded: use Smem<T>().
#undef __shared__
#pragma GCC poison __shared__

// The toolkit shows these overloads to nvcc alone.
template <typename... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute name, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), name, value);
}

// Threads switch only at barriers and warp-wide instructions, so every update is atomic.
template <typename T>
concept AtomicInteger =
    std::same_as<T, int> || std::same_as<T, unsigned> || std::same_as<T, unsigned long long>;

template <typename T>
  requires AtomicInteger<T> || std::floating_point<T>
T atomicAdd(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, *target + value);
}

template <typename T>
  requires AtomicInteger<T> || std::same_as<T, float>
T atomicExch(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, value);
}

template <AtomicInteger T>
  requires(sizeof(T) == 4)
T atomicSub(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, *target - value);
}

template <typename T>
  requires AtomicInteger<T> || std::same_as<T, long long>
T atomicMin(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, T{std::min(*target, value)});
}

template <typename T>
  requires AtomicInteger<T> || std::same_as<T, long long>
T atomicMax(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, T{std::max(*target, value)});
}

template <AtomicInteger T>
T atomicAnd(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, *target & value);
}

template <AtomicInteger T>
T atomicOr(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, *target | value);
}

template <AtomicInteger T>
T atomicXor(T* target, std::type_identity_t<T> value) {
  return std::exchange(*target, *target ^ value);
}

template <AtomicInteger T>
T atomicCAS(T* target, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return std::exchange(*target, T{*target == expected ? value : *target});
}

inline unsigned atomicInc(unsigned* target, unsigned last) {
  return std::exchange(*target, *target >= last ? 0 : *target + 1);
}

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
[[noreturn]] inline void __trap() { longleaf::emulator::FailInKernel("__trap()"); }

// Cache hints change nothing here.
auto __ldg(const auto* source) { return *source; }
auto __ldcg(const auto* source) { return *source; }
auto __ldcs(const auto* source) { return *source; }
void __stcg(auto* target, auto value) { *target = value; }
void __stcs(auto* target, auto value) { *target = value; }

template <typename A, typename B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
std::common_type_t<A, B> min(A a, B b) {
  if constexpr (std::floating_point<std::common_type_t<A, B>>) return std::fmin(a, b);
  return std::min<std::common_type_t<A, B>>(a, b);
}

template <typename A, typename B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
std::common_type_t<A, B> max(A a, B b) {
  if constexpr (std::floating_point<std::common_type_t<A, B>>) return std::fmax(a, b);
  return std::max<std::common_type_t<A, B>>(a, b);
}

// Macros, because glibc declares these names for itself. __expf and __fdividef take the card's two
// steps, so that they have the bits of a kernel that spells those out.
#define __expf(x) exp2f(static_cast<float>(x) * 1.44269504F)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __powf(x, y) powf(x, y)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)
#define __tanhf(x) tanhf(x)
#define __sincosf(x, sine, cosine) sincosf(x, sine, cosine)
#define rsqrtf(x) (1.0F / sqrtf(x))

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126F ? 0 / b : 1 / b); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1.0F / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return static_cast<float>(1.0 / sqrt(double{x})); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0.0F), 1.0F); }

inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }

// These saturate, and take NaN to 0.
inline unsigned __float2uint_rn(float x) {
  return static_cast<unsigned>(fmin(fmax(nearbyint(double{x}), 0.0), double{~0U}));
}

inline unsigned long long __float2ull_rn(float x) {
  return x >= 0x1p64F ? ~0ULL : static_cast<unsigned long long>(fmaxf(nearbyintf(x), 0));
}

inline int __vimax3_s32(int a, int b, int c) { return std::max({a, b, c}); }

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline int __clzll(unsigned long long x) { return std::countl_zero(x); }
inline int __ffs(unsigned x) { return x == 0 ? 0 : std::countr_zero(x) + 1; }
inline int __ffsll(unsigned long long x) { return x == 0 ? 0 : std::countr_zero(x) + 1; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<__uint128_t>(a) * b >> 64;
}

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (x >> i & 1) << (31 - i);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
