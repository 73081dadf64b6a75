// CUDA's barriers, shuffles, votes, matches and warp reductions.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>

#include "tests/emulator/simt.h"

inline constexpr int warpSize = longleaf::emulator::kLanes;

namespace longleaf::emulator {

struct Exchange {
  uint64_t value = 0;
  int source = 0;  // For shuffles.
  uint64_t result = 0;
};

inline Exchange& At(void* const* operands, int lane) {
  return *static_cast<Exchange*>(operands[lane]);
}

template <typename Visit>
void ForEachLane(unsigned lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

inline void ShuffleLanes(void* const* operands, unsigned lanes) {
  ForEachLane(lanes, [&](int lane) {
    Exchange& own = At(operands, lane);
    // Reading a lane that takes no part is undefined, so it yields poison.
    own.result = (lanes >> own.source & 1) != 0 ? At(operands, own.source).value : ~uint64_t{0};
  });
}

inline void MatchLanes(void* const* operands, unsigned lanes) {
  ForEachLane(lanes, [&](int lane) {
    Exchange& own = At(operands, lane);
    ForEachLane(lanes, [&](int other) {
      own.result |= uint64_t{At(operands, other).value == own.value} << other;
    });
  });
}

template <typename T, typename Combine>
void ReduceLanes(void* const* operands, unsigned lanes) {
  auto total = static_cast<T>(At(operands, std::countr_zero(lanes)).value);
  ForEachLane(lanes & (lanes - 1), [&](int lane) {
    total = Combine()(total, static_cast<T>(At(operands, lane).value));
  });
  ForEachLane(lanes, [&](int lane) { At(operands, lane).result = total; });
}

inline void MeetLanes(void* const* /*operands*/, unsigned /*lanes*/) {}

template <typename Result, typename T>
Result ExchangeInWarp(unsigned mask, WarpInstruction instruction, T value, int source = 0) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  Exchange exchange{.source = source};
  std::memcpy(&exchange.value, &value, sizeof value);
  JoinWarp(mask, instruction, &exchange);
  Result result;
  std::memcpy(static_cast<void*>(&result), &exchange.result, sizeof result);
  return result;
}

template <typename Combine, typename T>
T Reduce(unsigned mask, T value) {
  static_assert(std::is_same_v<T, int> || std::is_same_v<T, unsigned>);
  return ExchangeInWarp<T>(mask, ReduceLanes<T, Combine>, value);
}

template <typename T>
T Shuffle(unsigned mask, T value, int source) {
  return ExchangeInWarp<T>(mask, ShuffleLanes, value, source);
}

struct Least {
  auto operator()(auto a, auto b) const { return std::min(a, b); }
};

struct Greatest {
  auto operator()(auto a, auto b) const { return std::max(a, b); }
};

}  // namespace longleaf::emulator

inline void __syncthreads() { longleaf::emulator::JoinBlock(false); }
inline int __syncthreads_count(int vote) { return longleaf::emulator::JoinBlock(vote != 0).yes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return longleaf::emulator::JoinBlock(vote != 0).no == 0; }

inline void __syncwarp(unsigned mask = longleaf::emulator::kAllLanes) {
  longleaf::emulator::JoinWarp(mask, longleaf::emulator::MeetLanes, nullptr);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  const int first = longleaf::emulator::LaneId() & -width;
  return longleaf::emulator::Shuffle(mask, value, first + (source & (width - 1)));
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned lane = longleaf::emulator::LaneId();
  return longleaf::emulator::Shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned lane = longleaf::emulator::LaneId();
  const bool inside = lane % width + delta < static_cast<unsigned>(width);
  return longleaf::emulator::Shuffle(mask, value, inside ? lane + delta : lane);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  const int lane = longleaf::emulator::LaneId();
  const int source = (lane ^ bits) & (warpSize - 1);
  return longleaf::emulator::Shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const unsigned bit = unsigned{vote != 0} << longleaf::emulator::LaneId();
  return longleaf::emulator::Reduce<std::bit_or<>>(mask, bit);
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote == 0) == 0; }

template <typename T>
unsigned __match_any_sync(unsigned mask, T value) {
  return longleaf::emulator::ExchangeInWarp<unsigned>(mask, longleaf::emulator::MatchLanes, value);
}

template <typename T>
T __reduce_add_sync(unsigned mask, T value) {
  return longleaf::emulator::Reduce<std::plus<>>(mask, value);
}

template <typename T>
T __reduce_min_sync(unsigned mask, T value) {
  return longleaf::emulator::Reduce<longleaf::emulator::Least>(mask, value);
}

template <typename T>
T __reduce_max_sync(unsigned mask, T value) {
  return longleaf::emulator::Reduce<longleaf::emulator::Greatest>(mask, value);
}

inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
  return longleaf::emulator::Reduce<std::bit_or<>>(mask, value);
}
