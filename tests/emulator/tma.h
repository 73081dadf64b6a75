// Tensor maps, and TMA's copies in flight.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace longleaf::emulator {

struct Cluster;

// What an emulated CUtensorMap holds. Along the first dimension, everything counts bytes.
struct TensorMap {
  static constexpr int kMaxRank = 3;

  char* data;
  int rank;
  int element_bytes;
  int swizzle_bytes;  // 0 for none.
  std::array<int64_t, kMaxRank> sizes;
  std::array<int64_t, kMaxRank> strides;
  std::array<int, kMaxRank> box;

  int BoxBytes() const { return box[0] * box[1] * box[2]; }
};

struct BoxCopy {
  TensorMap map;
  std::array<int64_t, TensorMap::kMaxRank> corner;
  char* shared;
  uint64_t* barrier;  // Null for a store.
};

// The stand-in for the driver's function of this type.
extern const decltype(&cuTensorMapEncodeTiled) kEncodeTensorMap;

// Lands one of the running cluster's loads whose barrier a thread waits at, if there is one.
bool LandAwaitedLoad();

// Does all that the cluster has in flight, as happens when it stands still for long.
void FinishBoxCopies(Cluster& cluster);

}  // namespace longleaf::emulator
