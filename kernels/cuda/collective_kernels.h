// The kernels around NCCL's calls.
#pragma once

#include <cstdint>

#include "kernels/cuda/device.h"

namespace longleaf {

inline constexpr int kMaxCudaRanks = 128;

// In device memory, because events cannot time the parts of a graph's every launch.
struct GpuStopwatch {
  uint64_t started = 0;
  uint64_t nanoseconds = 0;
};

void QueueStart(CudaDevice& device, GpuStopwatch* stopwatch);
// The time counts `weight` times over.
void QueueStop(CudaDevice& device, GpuStopwatch* stopwatch, int weight);

// An aborted broadcast delivers anything, and the kernels queued behind it still run. So this stops
// the stopwatch and, if the host has set `aborted` in pinned memory, fills `data` with 0xFF.
void QueueEndOfBroadcast(CudaDevice& device, void* data, size_t bytes, const int* aborted,
                         GpuStopwatch* stopwatch);

// NCCL gathers equal, contiguous shares. So each rank's columns of `whole` travel in a slot of
// `whole.rows` rows, each `pitch` bytes: room for the widest range, in multiples of 16.
struct GatherSlots {
  Tensor whole;
  std::byte* slots;
  int pitch;
  int rank;
  int ranks;
  Range owned[kMaxCudaRanks];
};

// Fills this rank's slot, and starts the stopwatch.
void QueuePack(CudaDevice& device, const GatherSlots& gather, GpuStopwatch* stopwatch);
// Empties the other ranks' slots, and stops it.
void QueueUnpack(CudaDevice& device, const GatherSlots& gather, GpuStopwatch* stopwatch);

// Copies float32 to bf16 of the same shape, and starts the stopwatch.
void QueueNarrow(CudaDevice& device, Tensor from, Tensor to, GpuStopwatch* stopwatch);
// Copies it back, and stops the stopwatch.
void QueueWiden(CudaDevice& device, Tensor from, Tensor to, GpuStopwatch* stopwatch);

}  // namespace longleaf
