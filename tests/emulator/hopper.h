// Hopper's instructions, for the twin of kernels/cuda/hopper.cuh, which documents them.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <initializer_list>

namespace longleaf::emulator {

bool ElectLane();
void SetRegisters(int count);
void JoinCluster();

// In place of a block's rank in its cluster, or of a mask of them.
inline constexpr int kOwnBlock = -1;

void InitMbarrier(uint64_t* barrier, int arrivals);
void ArriveAtMbarrier(uint64_t* barrier, int rank, int expected_bytes);
void AwaitMbarrier(uint64_t* barrier, unsigned parity);

// A load poisons its target at the start, and lands only when no thread can go on without it. A
// store reads shared memory at its wait.
void StartBoxLoad(void* shared, const CUtensorMap& map, std::initializer_list<int> corner,
                  uint64_t* barrier, int blocks);
void StartBoxStore(const void* shared, const CUtensorMap& map, std::initializer_list<int> corner);
void CommitStoreGroup();
void FinishStoreGroups(int keep);

struct WgmmaOperands {
  void* sums;
  int columns;
  bool add;
  bool b_transposed;
  bool a_in_registers;
  uint64_t a;
  uint64_t b;
  // By value: the compiler gives a new register to whatever the source writes over them.
  std::array<uint32_t, 4> a_registers;
  bool bytes = false;  // Integer sums of signed by unsigned bytes, in place of bf16.
};

// Shared memory and the sums are read, and the sums written, at the wait.
void StartWgmma(const WgmmaOperands& operands);
void FenceWgmmas();
void CommitWgmmaGroup();
void FinishWgmmaGroups(int keep);

}  // namespace longleaf::emulator
