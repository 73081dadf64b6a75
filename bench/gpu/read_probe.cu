#include "bench/gpu/read_probe.h"
#include "kernels/cuda/ptx.cuh"

namespace longleaf {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentBlocks = 8;

__global__ void __launch_bounds__(kThreads) ReadKernel(uint4* data, int64_t count) {
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  uint32_t sum = 0;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += threads) {
    const uint4 chunk = data[i];
    sum += chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (sum == 0x9E3779B9) data->x = sum;  // Keeps the loads alive.
}

}  // namespace

cudaError_t ReadEverything(void* data, int64_t bytes, int multiprocessors, cudaStream_t stream) {
  return Launch(ReadKernel, {dim3(kResidentBlocks * multiprocessors), dim3(kThreads), 0, stream},
                static_cast<uint4*>(data), bytes / 16);
}

}  // namespace longleaf
