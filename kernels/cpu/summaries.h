#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/kv_state.h"

namespace longleaf {

// Makes the summaries that blocks are chosen by. Calls for different slices may run at once.
class Summarizer {
 public:
  // `importance` has room for the capacity's states.
  Summarizer(const KvState& kv, Buffer importance) : kv_(kv), importance_(std::move(importance)) {}

  // Credits the keys in each row's window with the attention that the row gave them.
  void AddImportance(const Batch& batch, std::span<const int32_t> rows, int slice) const;
  void Summarize(const Batch& batch, FilledPage page, int slice) const;

 private:
  using Keys = std::vector<float>;  // A block's, end to end.

  Keys ReadKeys(const Plane& plane) const;
  void Narrow(const std::vector<float>& numbers, Word* out) const;
  // Each channel's lowest value, and then each one's highest.
  std::vector<float> Bounds(const Keys& keys) const;
  std::vector<float> SumRepresentatives(const Keys& keys, const Segment& segment, int start,
                                        int slice) const;
  void Sketch(const Keys& keys, std::span<Word> summary) const;
  // A ring over the most recent positions.
  std::span<float> Importance(const Segment& segment, int slice, int head) const;

  const KvState& kv_;
  Buffer importance_;
};

}  // namespace longleaf
