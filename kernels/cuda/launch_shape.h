#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace longleaf {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t smem = 0;  // Bytes. More than 48 KiB needs cudaFuncSetAttribute first, on each device.
  cudaStream_t stream = nullptr;
  // These two need compute capability 9.0.
  bool dependent = false;  // It may start before the previous kernel ends: see WaitForPriorKernel.
  unsigned cluster = 1;    // Neighbouring blocks along x that run together.
};

}  // namespace longleaf
