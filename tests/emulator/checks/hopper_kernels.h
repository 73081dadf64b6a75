// Small kernels for testing the emulation of Hopper, with bugs that can be switched on.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace longleaf::emulator {

enum class PipelineBug {
  kNone,
  kNoWaitForLoad,
  kWrongPhase,
  kTooFewBytes,
  kTooManyBytes,
  kNoWgmmaFence,
  kNoWaitForSums,
  kStageReleasedEarly,
  kWrongDescriptorStep,
  kWrongDescriptorStride,
  kDescriptorPastTheEnd,
  kOneWarpSkipsWgmma,
  kUnswizzledLoad,
  kWrongStoreSwizzle,
  kNoWaitForStore,
  kNoClusterSync,
  kLeavesClusterEarly,
  kTooManyRegisters,
};

// c = a b^T, in bf16 with float32 results.
struct Matmul {
  static constexpr int kRows = 128;
  static constexpr int kColumns = 64;
  static constexpr int kDepth = 320;

  const uint16_t* a;
  const uint16_t* b;
  float* c;
};

// A cluster of two blocks shares b by multicast, through a ring of two stages.
cudaError_t MultiplyByWgmma(const Matmul& matmul, PipelineBug bug);
cudaError_t MultiplyByMma(const Matmul& matmul);

// Loads the box at (x, y), of `words` words, to `out`. Then adds 100 to each, and stores the box.
cudaError_t LoadAndStoreBox(const CUtensorMap& map, int x, int y, int words, int* out);

// A kernel of a chain: out[i] = in[i] + 1, for kWords words.
struct Link {
  static constexpr int kBlocks = 4;
  static constexpr int kWords = 4 * kBlocks;
  enum Read { kPlain, kCopyAsync, kTma };

  const int* in;
  int* out;
  Read read = kPlain;
  bool reads_early = false;  // These three are before its wait.
  bool writes_early = false;
  bool signals_early = true;
  bool waits = true;
  bool dependent = true;
};

cudaError_t QueueLink(const Link& link, cudaStream_t stream);

}  // namespace longleaf::emulator
