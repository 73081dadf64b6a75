// The emulated twin of kernels/cuda/hopper.cuh, which documents these functions.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/swizzle.cuh"
#include "tests/emulator/hopper.h"

namespace longleaf {

inline bool ElectOne() { return emulator::ElectLane(); }

inline void StoreMatrices(void* row, const uint32_t (&r)[4]) { emulator::StoreFragments(row, r); }

template <int kCount>
void ShrinkRegisters() {
  emulator::SetRegisters(kCount);
}

template <int kCount>
void GrowRegisters() {
  emulator::SetRegisters(kCount);
}

inline void SyncCluster() { emulator::JoinCluster(); }

using Mbarrier = uint64_t;

inline void InitBarrier(Mbarrier& barrier, int arrivals) {
  emulator::InitMbarrier(&barrier, arrivals);
}

inline void FenceBarrierInit() {}
inline void FenceProxyAsync() {}

inline void Arrive(Mbarrier& barrier) {
  emulator::ArriveAtMbarrier(&barrier, emulator::kOwnBlock, 0);
}

inline void ArriveExpecting(Mbarrier& barrier, int bytes) {
  emulator::ArriveAtMbarrier(&barrier, emulator::kOwnBlock, bytes);
}

inline void ArriveInBlock(Mbarrier& barrier, int rank) {
  emulator::ArriveAtMbarrier(&barrier, rank, 0);
}

inline void WaitBarrier(Mbarrier& barrier, unsigned parity) {
  emulator::AwaitMbarrier(&barrier, parity);
}

// It never gives up, so that a deadlock is reported and does not spin.
inline bool TryWaitBarrier(Mbarrier& barrier, unsigned parity) {
  WaitBarrier(barrier, parity);
  return true;
}

inline void PrefetchTensorMap(const CUtensorMap& /*map*/) {}

inline uint64_t TmaCacheHint(bool /*evict_first*/) { return 0; }

inline void TmaLoad(void* shared, const CUtensorMap& map, int x, int y, Mbarrier& barrier,
                    uint64_t /*policy*/) {
  emulator::StartBoxLoad(shared, map, {x, y}, &barrier, emulator::kOwnBlock);
}

inline void TmaLoad(void* shared, const CUtensorMap& map, int x, int y, int z, Mbarrier& barrier,
                    uint64_t /*policy*/ = 0) {
  emulator::StartBoxLoad(shared, map, {x, y, z}, &barrier, emulator::kOwnBlock);
}

inline void TmaLoadMulticast(void* shared, const CUtensorMap& map, int x, int y, Mbarrier& barrier,
                             uint16_t blocks, uint64_t /*policy*/) {
  emulator::StartBoxLoad(shared, map, {x, y}, &barrier, blocks);
}

inline void TmaStore(const CUtensorMap& map, int x, int y, const void* shared) {
  emulator::StartBoxStore(shared, map, {x, y});
}

inline void CommitTmaStores() { emulator::CommitStoreGroup(); }

template <int kPending>
void WaitTmaStores() {
  emulator::FinishStoreGroups(kPending);
}

inline void WgmmaFence() { emulator::FenceWgmmas(); }
inline void WgmmaCommit() { emulator::CommitWgmmaGroup(); }

template <int kPending>
void WgmmaWait() {
  emulator::FinishWgmmaGroups(kPending);
}

template <class Registers>
void PinRegisters(Registers& /*r*/) {}

template <bool kTransposed = false, class Sums>
void Wgmma(Sums& sums, uint64_t a, uint64_t b, bool add = true) {
  constexpr int kN = 2 * sizeof(Sums) / sizeof(float);
  emulator::StartWgmma({&sums, kN, add, kTransposed, false, a, b, {}});
}

template <bool kTransposed = false, class Sums>
void Wgmma(Sums& sums, const uint32_t (&a)[4], uint64_t b, bool add = true) {
  constexpr int kN = 2 * sizeof(Sums) / sizeof(float);
  emulator::StartWgmma({&sums, kN, add, kTransposed, true, 0, b, std::to_array(a)});
}

inline void WgmmaInt8(int (&d)[64], const uint32_t (&a)[4], uint64_t b, bool add) {
  emulator::StartWgmma({d, 128, add, false, true, 0, b, std::to_array(a), /*bytes=*/true});
}

}  // namespace longleaf
