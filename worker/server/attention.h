// Attention modes on the wire.
#pragma once

#include <algorithm>
#include <array>

#include "proto/worker.pb.h"
#include "worker/engine/request.h"

namespace longleaf {

inline constexpr std::array<std::pair<AttentionMode, v1::Attention>, 3> kWireModes = {
    {{AttentionMode::kDense, v1::ATTENTION_DENSE},
     {AttentionMode::kRetrieval, v1::ATTENTION_RETRIEVAL},
     {AttentionMode::kSkim, v1::ATTENTION_SKIM}}};

inline v1::Attention ToWire(AttentionMode mode) {
  return std::ranges::find_if(kWireModes, [&](auto pair) { return pair.first == mode; })->second;
}

inline AttentionChoice ToAttentionChoice(const internal::ReadRule& from) {
  AttentionChoice choice{.opening = from.opening(), .question = from.question()};
  for (const auto& [mode, wire] : kWireModes) {
    if (wire == from.attention()) choice.mode = mode;
  }
  return choice;
}

}  // namespace longleaf
