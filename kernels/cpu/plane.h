// Vectors of one size, interleaved in strips as the kernels read them; see vector_kernels.h.
#pragma once

#include <array>

#include "kernels/cpu/vector_kernels.h"

namespace longleaf {

// Room for one key or value, as stored.
struct alignas(64) StoredVector : std::array<std::byte, kMaxHeadSize * sizeof(float)> {};

// Within a strip, each `run` of neighbouring vectors takes turns, `unit` bytes at a time.
struct PlaneFormat {
  int bytes = 0;  // Of a vector's numbers.
  int unit = sizeof(Word);
  int run = kStripKeys;
  int scale_bytes = 0;

  int StripBytes() const { return kStripKeys * (bytes + scale_bytes); }
};

struct Plane : PlaneFormat {
  std::byte* data = nullptr;

  std::byte* Strip(int64_t index) const { return data + index * StripBytes(); }
  // A vector's numbers, and then its scale if it has one. Threads may write neighbours at once.
  void Read(int64_t index, void* to) const;
  void Write(int64_t index, const void* from) const;
  void CopyTo(int64_t index, const Plane& other, int64_t other_index) const;
  // Zeroes the vectors from `index` to the end of its strip.
  void ClearRest(int index) const;
};

}  // namespace longleaf
