// The emulated twin of kernels/cuda/ptx.cuh, which documents these functions.
#pragma once

#include <ctime>
#include <type_traits>

#include "kernels/cuda/launch_shape.h"
#include "tests/emulator/intrinsics.h"
#include "tests/emulator/simt.h"
#include "tests/emulator/tensor_core.h"

namespace longleaf {
namespace emulator {

template <typename T>
const void* PointerOrNull(const T& argument) {
  if constexpr (std::is_pointer_v<T>) return argument;
  return nullptr;
}

}  // namespace emulator

template <typename T>
T& Smem() {
  static_assert(alignof(T) <= 1024);
  return *static_cast<T*>(emulator::SharedMemory(sizeof(T)));
}

inline uint32_t SmemAddress(const void* pointer) { return emulator::SharedAddress(pointer); }

inline void MmaBf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::MultiplyFragments(c, a, b0, b1);
}

inline void MmaInt8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::MultiplyByteFragments(c, a, b0, b1);
}

inline void MmaInt8(int (&c)[4], const uint32_t (&a)[2], uint32_t b) {
  MmaInt8(c, {a[0], a[1], 0, 0}, b, 0);
}

template <int kCount>
  requires(kCount == 2 || kCount == 4)
void LoadMatrices(uint32_t (&r)[kCount], const void* row) {
  emulator::LoadFragments(r, kCount, /*transposed=*/false, row);
}

template <int kCount>
  requires(kCount == 2 || kCount == 4)
void LoadMatricesTransposed(uint32_t (&r)[kCount], const void* row) {
  emulator::LoadFragments(r, kCount, /*transposed=*/true, row);
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline float Reciprocal(float x) { return __fdividef(1, x); }

inline uint32_t MaskAndSet(uint32_t bits, uint32_t mask, uint32_t set) {
  return (bits & mask) | set;
}

inline uint32_t PickBytes(uint32_t word, uint32_t how) {
  uint32_t result = __byte_perm(word, 0, how);
  for (int i = 0; i < 4; ++i) {
    if ((how >> 4 * i & 8) == 0) continue;
    const uint32_t byte = 0xFFU << 8 * i;
    result = (result >> 8 * i & 0x80) != 0 ? result | byte : result & ~byte;
  }
  return result;
}

inline void CopyAsync16(void* shared, const void* global, bool valid = true) {
  if (valid && global == nullptr) emulator::FailInKernel("cp.async from a null pointer");
  emulator::StartCopy(shared, valid ? global : nullptr);
}

inline void CopyOnceAsync16(void* shared, const void* global) { CopyAsync16(shared, global); }

inline void CommitCopies() { emulator::CommitCopyGroup(); }

template <int kPending>
void WaitCopies() {
  emulator::FinishCopyGroups(kPending);
}

inline uint64_t CreateCachePolicy(bool /*evict_first*/) { return 0; }

inline void WaitForPriorKernel() { emulator::AwaitPriorGrid(); }
inline void LaunchDependents() { emulator::SignalDependents(); }

inline uint64_t Nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

template <typename... Params>
[[nodiscard]] cudaError_t Launch(void (*kernel)(Params...), const LaunchShape& shape,
                                 std::type_identity_t<const Params&>... args) {
  static_assert((std::is_trivially_destructible_v<Params> && ...));
  static_assert((sizeof(Params) + ... + 0) <= 32764, "over CUDA's limit for kernel parameters");
  return emulator::LaunchKernel(reinterpret_cast<const void*>(kernel), shape,
                                {emulator::PointerOrNull(args)...}, [=] { kernel(args...); });
}

}  // namespace longleaf
