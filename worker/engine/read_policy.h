// From the attention that a request asks for to how its rows are read, and how long it may be.
#pragma once

#include "absl/status/statusor.h"
#include "worker/engine/request.h"
#include "worker/rank/memory_plan.h"

namespace longleaf {

// A last message that is longer is taken for the document, and skimmed up to --skim-tail.
inline constexpr int kMaxSkimQuestion = 4096;

// Memory has no say in a plan, which is part of the answer. A prompt's tail is its last tokens,
// which retrieve; with no `prompt_length` there is none, as for a stored context.
absl::StatusOr<ReadPlan> PlanRead(const Setup& setup, const AttentionChoice& choice,
                                  std::optional<int> prompt_length = std::nullopt);
absl::StatusOr<ReadPlan> PlanRead(const Setup& setup, const Request& request);

// `info` with the limits of a sequence that is read so.
EngineInfo LimitedTo(EngineInfo info, ReadRule read, const Setup& setup, const MemoryPlan& memory);

}  // namespace longleaf
