// The definition of attention under every rule, in float64 and written for reading.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/paged_kv.h"

namespace longleaf {

// A token's input to the attention of every layer in turn: its queries, keys and values.
using Token = std::vector<float>;

// What a token gets from every layer in turn.
struct Attended {
  std::vector<float> output;
  std::vector<std::vector<int32_t>> blocks;  // For each slice.
};

struct AttentionModel {
  AttentionRule rule = {.block = 16};
  int head_size = 64;
  int group_heads = 2;
  std::vector<int> layer_heads = {2};  // KV heads in each layer.
  int rotated = 64;                    // Channels.
  float rotary_gain = 1;
  bool norms = false;

  static constexpr float kEpsilon = 1e-2F;  // Large enough to matter.

  int Slices() const;
  int TokenSize() const { return Slices() * (group_heads + 2) * head_size; }
  // Where a slice's vectors start in a token.
  int Query(int slice, int query_head) const;
  int Key(int slice) const;
  int Value(int slice) const;

  Rotary MakeRotary() const;
  std::vector<float> QueryGain() const;
  std::vector<float> KeyGain() const;
};

// The results of a sequence's tokens from `first` on. A back end that rounds may order two nearly
// equal blocks differently, so with `followed` the tokens attend to the blocks listed there; the
// lists returned are still the definition's own.
std::vector<Attended> AttendByDefinition(const AttentionModel& model, std::span<const Token> tokens,
                                         int first = 0, std::span<const Attended> followed = {});

}  // namespace longleaf
