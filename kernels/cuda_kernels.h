#pragma once

#include <cstdint>

namespace longleaf {

// The CUDA back end's two sets of kernels, which give the same bits. The portable set runs on any
// supported card. kAuto takes Hopper's where the card has them and they pass a check at start-up.
enum class CudaKernels : uint8_t { kAuto, kPortable, kHopper };

}  // namespace longleaf
