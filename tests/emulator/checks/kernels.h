// Small kernels for testing the emulator, most with a bug that can be switched on.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace longleaf::emulator {

enum class Bug {
  kNone,
  kNoBarrierAfterLoad,
  kNoBarrierBeforeReuse,
  kNoCopyWait,
  kWrongWaitCount,
  kSharedOverrun,
  kMisalignedCopy,
  kMisalignedLoad,
  kGlobalOverrun,
  kDivergentBarrier,
};

inline constexpr int kTile = 64;

// Reverses each of `tiles` runs of kTile values, through a two-stage cp.async pipeline.
cudaError_t ReverseTiles(const int4* in, int4* out, int tiles, Bug bug);

// What one thread gets from each intrinsic, given its own index as the value.
struct WarpResults {
  int broadcast, up, down, butterfly, half_sum, any, all, block_count, block_or, block_and;
  unsigned ballot, match;
  int after_exits;
};

cudaError_t UseWarpIntrinsics(WarpResults* results, int threads);

// Every thread of a 3-D launch adds 2^32 plus its global index.
cudaError_t SumIndices(unsigned long long* sum, dim3 grid, dim3 block);

// *out = the last word of `bytes` of shared memory, which the block before has overwritten.
cudaError_t ReadFreshSmem(int* out, size_t bytes, bool set_attribute);

cudaError_t Add(const int* in, int* out, int addend, cudaStream_t stream);

}  // namespace longleaf::emulator
