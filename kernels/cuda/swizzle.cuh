// How Hopper's copies and wgmma lay out tiles in shared memory. It has no PTX, and so no twin.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx.cuh"

namespace longleaf {

// In shared memory, a box's rows follow each other. A map that swizzles rows of 32, 64 or 128 bytes
// moves the byte at this offset, counted from a multiple of eight rows' bytes, to the result.
template <int kRowBytes>
__host__ __device__ constexpr int Swizzle(int offset) {
  return offset ^ (offset >> 7 & (kRowBytes / 16 - 1)) << 4;
}

// Describes swizzled rows of 128 bytes, from a multiple of 1,024 bytes on, as an operand of Wgmma.
// Adding n to the result moves its start by 16 n bytes, so 2 selects a row's next 16 values. Where
// rows run along N, `panel_bytes` lie between one run of 64 columns and the next.
__device__ __forceinline__ uint64_t MatrixDescriptor(const void* shared, int panel_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowsApart |
         (panel_bytes / 16 << 16 | (SmemAddress(shared) >> 4 & 0x3FFF));
}

// Describes rows of 16 bytes that follow each other. Their next 16 bytes lie `plane_bytes` later.
__device__ __forceinline__ uint64_t UnswizzledDescriptor(const void* shared, int plane_bytes) {
  constexpr uint64_t kEightRowsApart = uint64_t{128 / 16} << 32;
  return kEightRowsApart | (plane_bytes / 16 << 16 | (SmemAddress(shared) >> 4 & 0x3FFF));
}

}  // namespace longleaf
