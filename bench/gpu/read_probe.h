#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace longleaf {

// Reads the bytes, a multiple of 16, as fast as the GPU can. It may write the first four.
cudaError_t ReadEverything(void* data, int64_t bytes, int multiprocessors, cudaStream_t stream);

}  // namespace longleaf
