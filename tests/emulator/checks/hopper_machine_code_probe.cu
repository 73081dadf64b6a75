// One kernel that uses Hopper's wrappers, written with ours, with CUTLASS's, and with two planted
// bugs.
#define CUTLASS_ENABLE_GDC_FOR_SM90

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/grid_dependency_control.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "kernels/cuda/hopper.cuh"

namespace longleaf {
namespace {

namespace gmma = cute::SM90::GMMA;
using cutlass::arch::ClusterTransactionBarrier;
using gmma::Major;

enum class Variant { kOurs, kCute, kSwappedOperands, kDroppedTranspose };

struct Arguments {
  CUtensorMap map;
  float* out;
  uint64_t a, b;
  uint32_t registers[4];
  int x, y, z;
  bool add;
};

struct Shared {
  cute::uint128_t tile[64];
  Mbarrier barrier;
};

__device__ __forceinline__ void CopyWithCute(const Arguments& p, Shared& smem) {
  cutlass::arch::launch_dependent_grids();
  cutlass::arch::wait_on_dependent_grids();
  ClusterTransactionBarrier::init(&smem.barrier, p.x);
  cutlass::arch::fence_barrier_init();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  ClusterTransactionBarrier::arrive(&smem.barrier);
  ClusterTransactionBarrier::arrive(&smem.barrier, p.y, true);
  ClusterTransactionBarrier::arrive_and_expect_tx(&smem.barrier, p.z);
  constexpr auto kFirst = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
  constexpr auto kNormal = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  cute::SM90_TMA_LOAD_2D::copy(&p.map, &smem.barrier, kFirst, smem.tile, p.x, p.y);
  cute::SM90_TMA_LOAD_3D::copy(&p.map, &smem.barrier, kNormal, smem.tile, p.x, p.y, p.z);
  cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&p.map, &smem.barrier, 3, kFirst, smem.tile, p.x, p.y);
  *p.out = ClusterTransactionBarrier::try_wait(&smem.barrier, p.x);
  const uint32_t* r = p.registers;
  cute::SM90_U32x4_STSM_N::copy(r[0], r[1], r[2], r[3], smem.tile[0]);
  cute::tma_store_fence();
  cute::SM90_TMA_STORE_2D::copy(&p.map, smem.tile, p.x, p.y);
  cute::tma_store_arrive();
  cute::tma_store_wait<1>();
}

__device__ __forceinline__ void CopyWithOurs(const Arguments& p, Shared& smem) {
  LaunchDependents();
  WaitForPriorKernel();
  InitBarrier(smem.barrier, p.x);
  FenceBarrierInit();
  SyncCluster();
  Arrive(smem.barrier);
  ArriveInBlock(smem.barrier, p.y);
  ArriveExpecting(smem.barrier, p.z);
  TmaLoad(smem.tile, p.map, p.x, p.y, smem.barrier, TmaCacheHint(true));
  TmaLoad(smem.tile, p.map, p.x, p.y, p.z, smem.barrier, TmaCacheHint(false));
  TmaLoadMulticast(smem.tile, p.map, p.x, p.y, smem.barrier, 3, TmaCacheHint(true));
  *p.out = TryWaitBarrier(smem.barrier, p.x);
  StoreMatrices(smem.tile, p.registers);
  FenceProxyAsync();
  TmaStore(p.map, p.x, p.y, smem.tile);
  CommitTmaStores();
  WaitTmaStores<1>();
}

// Both majors of B, from shared memory and, up to 128 columns, from registers.
template <Variant kVariant, template <Major, Major, gmma::ScaleIn...> class FromShared,
          template <Major, Major, gmma::ScaleIn...> class FromRegisters, size_t... kIndex>
__device__ __forceinline__ void Multiply(const Arguments& p, std::index_sequence<kIndex...>) {
  constexpr bool kTakesRegisters = sizeof...(kIndex) <= 64 && sizeof...(kIndex) != 48;
  float d[] = {p.out[kIndex]...};
  uint32_t held[1][4] = {{p.registers[0], p.registers[1], p.registers[2], p.registers[3]}};
  const uint32_t(&r)[4] = held[0];
  PinRegisters(held);
  PinRegisters(d);
  if constexpr (kVariant == Variant::kCute) {
    const auto scale = static_cast<gmma::ScaleOut>(p.add);
    cute::warpgroup_arrive();
    FromShared<Major::K, Major::K>::fma(p.a, p.b, d[kIndex]..., scale);
    FromShared<Major::K, Major::MN>::fma(p.a, p.b, d[kIndex]...);
    if constexpr (kTakesRegisters) {
      FromRegisters<Major::K, Major::K>::fma(r[0], r[1], r[2], r[3], p.b, d[kIndex]..., scale);
      FromRegisters<Major::K, Major::MN>::fma(r[0], r[1], r[2], r[3], p.b, d[kIndex]...);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
  } else {
    WgmmaFence();
    Wgmma(d, p.a, p.b, p.add);
    kVariant == Variant::kSwappedOperands ? Wgmma<true>(d, p.b, p.a) : Wgmma<true>(d, p.a, p.b);
    if constexpr (kTakesRegisters) {
      Wgmma(d, r, p.b, p.add);
      Wgmma<kVariant != Variant::kDroppedTranspose>(d, r, p.b);
    }
    WgmmaCommit();
    WgmmaWait<0>();
  }
  PinRegisters(d);
  ((p.out[kIndex] = d[kIndex]), ...);
}

template <Variant kVariant>
__device__ __forceinline__ void Probe(const Arguments& p) {
  if constexpr (kVariant == Variant::kCute) {
    CopyWithCute(p, Smem<Shared>());
  } else {
    CopyWithOurs(p, Smem<Shared>());
  }
#define MULTIPLY(N)                                                                               \
  Multiply<kVariant, gmma::MMA_64x##N##x16_F32BF16BF16_SS, gmma::MMA_64x##N##x16_F32BF16BF16_RS>( \
      p, std::make_index_sequence<N / 2>())
  MULTIPLY(8);
  MULTIPLY(16);
  MULTIPLY(32);
  MULTIPLY(64);
  MULTIPLY(96);
  MULTIPLY(128);
  MULTIPLY(192);
  MULTIPLY(256);
}

}  // namespace

#define PROBE(name)                                                      \
  extern "C" __global__ void name(const __grid_constant__ Arguments p) { \
    Probe<Variant::k##name>(p);                                          \
  }

PROBE(Ours)
PROBE(Cute)
PROBE(SwappedOperands)
PROBE(DroppedTranspose)

}  // namespace longleaf
