// Everything that only nvcc can compile: inline PTX, shared memory and the launch. Kernels that
// keep to this header also run in the tests, which put a twin of it first on the include path.
//
// In the layouts below, g is lane / 4 and t is 2 * (lane % 4). A register holds two neighbouring
// bf16 values, the first in its low half.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/launch_shape.h"

namespace longleaf {

// The block's dynamic shared memory, uninitialised and aligned to 16 bytes.
template <typename T>
__device__ __forceinline__ T& Smem() {
  extern __shared__ __align__(16) unsigned char dynamic_smem[];
  return *reinterpret_cast<T*>(dynamic_smem);
}

__device__ __forceinline__ uint32_t SmemAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// C (16 x 8) += A (16 x 16) B (16 x 8), by a whole warp.
//   a: A[g][t..], A[g + 8][t..], A[g][t + 8..], A[g + 8][t + 8..]
//   b0, b1: B[t..][g], B[t + 8..][g]
//   c: C[g][t], C[g][t + 1], C[g + 8][t], C[g + 8][t + 1]
__device__ __forceinline__ void MmaBf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A whole warp loads two or four 8 x 8 matrices from shared memory. Lane 8 i + j points at row j of
// matrix i, aligned to 16 bytes, and r[i] receives M_i[g][t..].
__device__ __forceinline__ void LoadMatrices(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(SmemAddress(row))
               : "memory");
}

__device__ __forceinline__ void LoadMatrices(uint32_t (&r)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x2.m8n8.shared.b16 {%0, %1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(SmemAddress(row))
               : "memory");
}

// The same, but r[i] receives M_i[t..][g].
__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(SmemAddress(row))
               : "memory");
}

__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&r)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x2.trans.m8n8.shared.b16 {%0, %1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(SmemAddress(row))
               : "memory");
}

// 2^x in one instruction: good to two units in the last place, exact at 0, and never subnormal.
__device__ __forceinline__ float Exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// (bits & mask) | set. Left to itself, the compiler spends an instruction on each constant.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t bits, uint32_t mask, uint32_t set) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xF0 & 0xCC) | 0xAA;"
      : "=r"(result)
      : "r"(bits), "r"(mask), "r"(set));
  return result;
}

// Starts to copy 16 aligned bytes. If not `valid`, it reads nothing and writes zeros.
__device__ __forceinline__ void CopyAsync16(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(SmemAddress(shared)), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// Closes the group of copies that this thread has started since its last commit.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" : : : "memory");
}

// Waits for all but this thread's newest kPending groups. Other threads need a barrier as well.
template <int kPending>
__device__ __forceinline__ void WaitCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// A clock that all multiprocessors share. Before Hopper it ticks about once a microsecond.
__device__ __forceinline__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

template <typename... Params>
[[nodiscard]] cudaError_t Launch(void (*kernel)(Params...), const LaunchShape& shape,
                                 std::type_identity_t<Params>... args) {
  void* pointers[] = {&args..., nullptr};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), shape.grid, shape.block, pointers,
                          shape.smem, shape.stream);
}

}  // namespace longleaf
