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

// The block's dynamic shared memory, uninitialised. Swizzled tiles need its 1,024-byte alignment.
template <typename T>
__device__ __forceinline__ T& Smem() {
  extern __shared__ __align__(1024) unsigned char dynamic_smem[];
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

// C (16 x 8) += A (16 x 32, signed bytes) B (32 x 8, unsigned bytes). With u = 2 t:
//   a: A[g][u..], A[g + 8][u..], A[g][u + 16..], A[g + 8][u + 16..]
//   b0, b1: B[u..][g], B[u + 16..][g]
__device__ __forceinline__ void MmaInt8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with 16 inputs.
__device__ __forceinline__ void MmaInt8(int (&c)[4], const uint32_t (&a)[2], uint32_t b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.u8.s32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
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

// 1 / x in one instruction: good to one unit in the last place, and never subnormal.
__device__ __forceinline__ float Reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// (bits & mask) | set. Left to itself, the compiler spends an instruction on each constant.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t bits, uint32_t mask, uint32_t set) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xF0 & 0xCC) | 0xAA;"
      : "=r"(result)
      : "r"(bits), "r"(mask), "r"(set));
  return result;
}

// Byte i of the result is the byte of `word` that nibble i of `how` numbers. With 8 added to the
// nibble, it is that byte's top bit, eight times.
__device__ __forceinline__ uint32_t PickBytes(uint32_t word, uint32_t how) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(how));
  return result;
}

// Starts to copy 16 aligned bytes. If not `valid`, it reads nothing and writes zeros.
__device__ __forceinline__ void CopyAsync16(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(SmemAddress(shared)), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for bytes that are read once: L2 evicts them first.
__device__ __forceinline__ void CopyOnceAsync16(void* shared, const void* global) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, policy;}"
      :
      : "r"(SmemAddress(shared)), "l"(global)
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

// An L2 policy, which changes no value: lines are evicted before all others, or else as usual.
__device__ __forceinline__ uint64_t CreateCachePolicy(bool evict_first) {
  uint64_t policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Returns once the stream's previous kernel has ended and its writes can be seen. A kernel with
// LaunchShape::dependent must call it, or the next kernel's wait would not cover the previous one.
// Until then it writes no global memory, and reads only what no kernel still running writes.
__device__ __forceinline__ void WaitForPriorKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// A dependent kernel may start once every block of this one has called this, or has ended.
__device__ __forceinline__ void LaunchDependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}

// A clock that all multiprocessors share. Before Hopper it ticks about once a microsecond.
__device__ __forceinline__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

template <typename... Params>
[[nodiscard]] cudaError_t Launch(void (*kernel)(Params...), const LaunchShape& shape,
                                 std::type_identity_t<const Params&>... args) {
  void* pointers[] = {const_cast<Params*>(&args)..., nullptr};
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {shape.grid, shape.block, shape.smem, shape.stream, attributes, 0};
  if (shape.dependent) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.cluster, 1, 1};
  }
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers);
}

}  // namespace longleaf
