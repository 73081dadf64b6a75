#include "kernels/cpu/plane.h"

#include <cstring>

namespace longleaf {
namespace {

// Calls `copy(place in the plane, offset in the vector, bytes)` for each piece of a vector, with
// the size as a constant.
template <class Copy>
void ForEachPiece(const Plane& plane, int64_t index, Copy copy) {
  std::byte* const strip = plane.Strip(index / kStripKeys);
  const auto [bytes, unit, run, scale_bytes] = static_cast<PlaneFormat>(plane);
  const int own = static_cast<int>(index % kStripKeys);
  std::byte* const first = strip + own / run * run * bytes + own % run * unit;
  const auto by_units = [&](auto size) {
    for (int offset = 0; offset < bytes; offset += size) copy(first + offset * run, offset, size);
  };
  if (run == 1) {
    copy(first, 0, bytes);
  } else if (unit == 1) {
    by_units(std::integral_constant<int, 1>());
  } else if (unit == 2) {
    by_units(std::integral_constant<int, 2>());
  } else {
    by_units(std::integral_constant<int, 4>());
  }
  if (scale_bytes > 0) copy(strip + kStripKeys * bytes + own * scale_bytes, bytes, scale_bytes);
}

}  // namespace

void Plane::Read(int64_t index, void* to) const {
  ForEachPiece(*this, index, [to](const std::byte* piece, int offset, auto size) {
    std::memcpy(static_cast<std::byte*>(to) + offset, piece, size);
  });
}

void Plane::Write(int64_t index, const void* from) const {
  ForEachPiece(*this, index, [from](std::byte* piece, int offset, auto size) {
    std::memcpy(piece, static_cast<const std::byte*>(from) + offset, size);
  });
}

void Plane::CopyTo(int64_t index, const Plane& other, int64_t other_index) const {
  StoredVector vector;
  Read(index, vector.data());
  other.Write(other_index, vector.data());
}

void Plane::ClearRest(int index) const {
  static constexpr StoredVector kZeros{};
  for (; index % run != 0; ++index) Write(index, kZeros.data());
  const int own = index % kStripKeys;
  if (own == 0) return;
  std::byte* const strip = Strip(index / kStripKeys);
  std::memset(strip + own * bytes, 0, (kStripKeys - own) * bytes);
  std::memset(strip + kStripKeys * bytes + own * scale_bytes, 0, (kStripKeys - own) * scale_bytes);
}

}  // namespace longleaf
