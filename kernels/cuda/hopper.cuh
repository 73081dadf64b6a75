// Hopper's inline PTX, for sources named *_sm90.cu, which are compiled for sm_90a alone. Like
// ptx.cuh, it has a twin in the tests.
//
// A warpgroup is four warps, the first of which has a number divisible by four.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/swizzle.cuh"

namespace longleaf {

// Warps, warpgroups and clusters.

// True in one lane of a whole warp, always the same one. Unlike `lane == 0`, it lets the compiler
// keep that lane's operands in uniform registers.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// The inverse of LoadMatrices.
__device__ __forceinline__ void StoreMatrices(void* row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(SmemAddress(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// A whole warpgroup gives up registers, or waits to get more, until each thread has kCount.
template <int kCount>
__device__ __forceinline__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kCount));
}

// All threads of the cluster meet. It publishes what FenceBarrierInit covers, but no other write.
__device__ __forceinline__ void SyncCluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
               :
               :
               : "memory");
}

// Barriers in shared memory. A phase ends when all its arrivals, and all the bytes that they
// announced, have come. Bytes may come before they are announced.

using Mbarrier = uint64_t;

// One of the two fences below follows, and then __syncthreads or SyncCluster.
__device__ __forceinline__ void InitBarrier(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :
               : "r"(SmemAddress(&barrier)), "r"(arrivals)
               : "memory");
}

// Shows this thread's new barriers to the cluster.
__device__ __forceinline__ void FenceBarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

// Shows this thread's writes to shared memory, new barriers included, to TMA and to Wgmma.
__device__ __forceinline__ void FenceProxyAsync() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

__device__ __forceinline__ void Arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               :
               : "r"(SmemAddress(&barrier))
               : "memory");
}

// One arrival, which also makes the phase wait for `bytes` from loads.
__device__ __forceinline__ void ArriveExpecting(Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(SmemAddress(&barrier)), "r"(bytes)
               : "memory");
}

// Arrives at this barrier's counterpart in block `rank` of the cluster, which must not have ended.
__device__ __forceinline__ void ArriveInBlock(Mbarrier& barrier, int rank) {
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [a];}"
      :
      : "r"(SmemAddress(&barrier)), "r"(rank)
      : "memory");
}

// Waits a short while for the current phase's parity to differ from `parity`, and says whether it
// does. A new barrier passes 1 and blocks 0.
__device__ __forceinline__ bool TryWaitBarrier(Mbarrier& barrier, unsigned parity) {
  uint32_t ended;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
      : "=r"(ended)
      : "r"(SmemAddress(&barrier)), "r"(parity)
      : "memory");
  return ended;
}

// Repeats TryWaitBarrier, and traps rather than hang. Not for code after GrowRegisters, where a
// trap makes ptxas ignore the registers taken.
__device__ __forceinline__ void WaitBarrier(Mbarrier& barrier, unsigned parity) {
  asm volatile(
      "{.reg .pred p; .reg .u32 n;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE; mov.u32 n, 0;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
      "add.u32 n, n, 1; setp.lt.u32 p, n, 0x100000; @p bra AGAIN; trap;\n"
      "DONE:}"
      :
      : "r"(SmemAddress(&barrier)), "r"(parity)
      : "memory");
}

// The tensor memory accelerator (TMA). One thread issues each copy. Maps come from tensor_map.h,
// in a __grid_constant__ parameter, and x is their fastest dimension.

// A hint that the map will be used soon.
__device__ __forceinline__ void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory");
}

// A constant policy for TmaLoad. Without `evict_first` it asks for nothing, which is not what
// CreateCachePolicy(false) gives: that made a matmul of 256 rows 60% slower.
__device__ __forceinline__ uint64_t TmaCacheHint(bool evict_first) {
  return evict_first ? 0x12F0000000000000 : 0x1000000000000000;
}

// Starts to copy the map's box at (x, y). What lies outside the tensor is not read, arrives as
// zeros, and counts towards the barrier's bytes like the rest.
__device__ __forceinline__ void TmaLoad(void* shared, const CUtensorMap& map, int x, int y,
                                        Mbarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(SmemAddress(shared)), "l"(&map), "r"(x), "r"(y), "r"(SmemAddress(&barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void TmaLoad(void* shared, const CUtensorMap& map, int x, int y, int z,
                                        Mbarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(SmemAddress(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(SmemAddress(&barrier)),
        "l"(policy)
      : "memory");
}

__device__ __forceinline__ void TmaLoad(void* shared, const CUtensorMap& map, int x, int y, int z,
                                        Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(SmemAddress(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(SmemAddress(&barrier))
      : "memory");
}

// The same, to that place and that barrier in each block of the cluster with a bit in `blocks`.
__device__ __forceinline__ void TmaLoadMulticast(void* shared, const CUtensorMap& map, int x, int y,
                                                 Mbarrier& barrier, uint16_t blocks,
                                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
      :
      : "r"(SmemAddress(shared)), "l"(&map), "r"(x), "r"(y), "r"(SmemAddress(&barrier)),
        "h"(blocks), "l"(policy)
      : "memory");
}

// Starts to copy a box out, after its writers' FenceProxyAsync. Rows past the tensor's last are
// dropped, but its columns are only cut at the next multiple of 16 bytes.
__device__ __forceinline__ void TmaStore(const CUtensorMap& map, int x, int y, const void* shared) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :
               : "l"(&map), "r"(x), "r"(y), "r"(SmemAddress(shared))
               : "memory");
}

// Closes the group of stores that this thread has started since its last commit.
__device__ __forceinline__ void CommitTmaStores() {
  asm volatile("cp.async.bulk.commit_group;" : : : "memory");
}

// Waits until all but this thread's newest kPending groups have read their shared memory.
template <int kPending>
__device__ __forceinline__ void WaitTmaStores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(kPending) : "memory");
}

// Matrix multiplication by a whole warpgroup.

// Comes between other accesses to a register and a Wgmma that uses it.
__device__ __forceinline__ void WgmmaFence() {
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

// Closes the group of Wgmma calls since the last commit.
__device__ __forceinline__ void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Waits for all but the newest kPending groups. Only then may their sums or operands be touched.
template <int kPending>
__device__ __forceinline__ void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

// No instruction: keeps the compiler from moving uses of the registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void PinRegisters(float (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(r[i]) : : "memory");
}

template <int kCount>
__device__ __forceinline__ void PinRegisters(int (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(r[i]) : : "memory");
}

template <int kCount>
__device__ __forceinline__ void PinRegisters(float (&r)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+f"(r[i][0]), "+f"(r[i][1]), "+f"(r[i][2]), "+f"(r[i][3]) : : "memory");
  }
}

template <int kCount>
__device__ __forceinline__ void PinRegisters(uint32_t (&r)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+r"(r[i][0]), "+r"(r[i][1]), "+r"(r[i][2]), "+r"(r[i][3]) : : "memory");
  }
}

// An asm statement names each register, so every N has its own. The arguments after N number the
// operands that follow the sums.
// clang-format off
#define LONGLEAF_NAMES8 "%0,%1,%2,%3"
#define LONGLEAF_NAMES16 LONGLEAF_NAMES8 ",%4,%5,%6,%7"
#define LONGLEAF_NAMES32 LONGLEAF_NAMES16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LONGLEAF_NAMES64 LONGLEAF_NAMES32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LONGLEAF_NAMES96 LONGLEAF_NAMES64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define LONGLEAF_NAMES128 LONGLEAF_NAMES96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LONGLEAF_NAMES160 LONGLEAF_NAMES128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define LONGLEAF_NAMES192 LONGLEAF_NAMES160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define LONGLEAF_NAMES224 LONGLEAF_NAMES192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define LONGLEAF_NAMES256 LONGLEAF_NAMES224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LONGLEAF_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define LONGLEAF_SIXTEEN(i) LONGLEAF_FOUR(i), LONGLEAF_FOUR(i + 4), LONGLEAF_FOUR(i + 8), LONGLEAF_FOUR(i + 12)
#define LONGLEAF_SUMS8 LONGLEAF_FOUR(0)
#define LONGLEAF_SUMS16 LONGLEAF_SUMS8, LONGLEAF_FOUR(4)
#define LONGLEAF_SUMS32 LONGLEAF_SIXTEEN(0)
#define LONGLEAF_SUMS64 LONGLEAF_SUMS32, LONGLEAF_SIXTEEN(16)
#define LONGLEAF_SUMS96 LONGLEAF_SUMS64, LONGLEAF_SIXTEEN(32)
#define LONGLEAF_SUMS128 LONGLEAF_SUMS96, LONGLEAF_SIXTEEN(48)
#define LONGLEAF_SUMS160 LONGLEAF_SUMS128, LONGLEAF_SIXTEEN(64)
#define LONGLEAF_SUMS192 LONGLEAF_SUMS160, LONGLEAF_SIXTEEN(80)
#define LONGLEAF_SUMS224 LONGLEAF_SUMS192, LONGLEAF_SIXTEEN(96)
#define LONGLEAF_SUMS256 LONGLEAF_SUMS224, LONGLEAF_SIXTEEN(112)
#define LONGLEAF_WGMMA(N, ADD)                                                                    \
  "{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                                   \
  " wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" LONGLEAF_NAMES##N "}, "
#define LONGLEAF_FROM_SHARED(N, A, B, ADD, TRANSPOSED)                                            \
  if constexpr (kN == N) {                                                                        \
    asm volatile(LONGLEAF_WGMMA(N, ADD) "%" #A ", %" #B ", p, 1, 1, 0, %" #TRANSPOSED ";}"        \
                 : LONGLEAF_SUMS##N : "l"(a), "l"(b), "r"(int{add}), "n"(int{kTransposed}));      \
  }
#define LONGLEAF_FROM_REGISTERS(N, A0, A1, A2, A3, B, ADD, TRANSPOSED)                            \
  if constexpr (kN == N) {                                                                        \
    asm volatile(LONGLEAF_WGMMA(N, ADD) "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B          \
                 ", p, 1, 1, %" #TRANSPOSED ";}"                                                  \
                 : LONGLEAF_SUMS##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),         \
                   "r"(int{add}), "n"(int{kTransposed}));                                         \
  }
#define LONGLEAF_FOUR_INTS(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define LONGLEAF_SIXTEEN_INTS(i) LONGLEAF_FOUR_INTS(i), LONGLEAF_FOUR_INTS(i + 4), LONGLEAF_FOUR_INTS(i + 8), LONGLEAF_FOUR_INTS(i + 12)
// clang-format on

// Starts D (64 x N) = A (64 x 16) B (16 x N) + (add ? D : 0) in bf16, with MmaBf16's bits. `sums`
// is float[N / 8][4] or float[N / 2]: warp w has the rows from 16 w, and each four sums are
// MmaBf16's c for the next eight columns. `a` and `b` come from MatrixDescriptor. Their rows run
// along K, or B's along N if kTransposed.
template <bool kTransposed = false, class Sums>
__device__ __forceinline__ void Wgmma(Sums& sums, uint64_t a, uint64_t b, bool add = true) {
  constexpr int kN = 2 * sizeof(Sums) / sizeof(float);
  static_assert(kN == 8 || kN == 16 || (kN % 32 == 0 && kN <= 256));
  float* d = reinterpret_cast<float*>(&sums);
  LONGLEAF_FROM_SHARED(8, 4, 5, 6, 7)
  LONGLEAF_FROM_SHARED(16, 8, 9, 10, 11)
  LONGLEAF_FROM_SHARED(32, 16, 17, 18, 19)
  LONGLEAF_FROM_SHARED(64, 32, 33, 34, 35)
  LONGLEAF_FROM_SHARED(96, 48, 49, 50, 51)
  LONGLEAF_FROM_SHARED(128, 64, 65, 66, 67)
  LONGLEAF_FROM_SHARED(160, 80, 81, 82, 83)
  LONGLEAF_FROM_SHARED(192, 96, 97, 98, 99)
  LONGLEAF_FROM_SHARED(224, 112, 113, 114, 115)
  LONGLEAF_FROM_SHARED(256, 128, 129, 130, 131)
}

// The same, with each warp's 16 rows of A in registers, as for MmaBf16.
template <bool kTransposed = false, class Sums>
__device__ __forceinline__ void Wgmma(Sums& sums, const uint32_t (&a)[4], uint64_t b,
                                      bool add = true) {
  constexpr int kN = 2 * sizeof(Sums) / sizeof(float);
  static_assert(kN == 8 || kN == 16 || kN == 32 || kN == 64 || kN == 128);
  float* d = reinterpret_cast<float*>(&sums);
  LONGLEAF_FROM_REGISTERS(8, 4, 5, 6, 7, 8, 9, 10)
  LONGLEAF_FROM_REGISTERS(16, 8, 9, 10, 11, 12, 13, 14)
  LONGLEAF_FROM_REGISTERS(32, 16, 17, 18, 19, 20, 21, 22)
  LONGLEAF_FROM_REGISTERS(64, 32, 33, 34, 35, 36, 37, 38)
  LONGLEAF_FROM_REGISTERS(128, 64, 65, 66, 67, 68, 69, 70)
}

// Starts D (64 x 128) = A (64 x 32, signed bytes) B (32 x 128, unsigned bytes) + (add ? D : 0).
// `a` is as for MmaInt8, and `b` comes from UnswizzledDescriptor.
__device__ __forceinline__ void WgmmaInt8(int (&d)[64], const uint32_t (&a)[4], uint64_t b,
                                          bool add) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %69, 0;"
      " wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.u8 {" LONGLEAF_NAMES128
      "}, {%64, %65, %66, %67}, %68, p;}"
      : LONGLEAF_SIXTEEN_INTS(0), LONGLEAF_SIXTEEN_INTS(16), LONGLEAF_SIXTEEN_INTS(32),
        LONGLEAF_SIXTEEN_INTS(48)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add})
      : "memory");
}

}  // namespace longleaf
