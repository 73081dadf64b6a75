#include "worker/engine/read_policy.h"

#include "base/status.h"
#include "worker/rank/attention_setup.h"

namespace longleaf {

absl::StatusOr<ReadPlan> PlanRead(const Setup& setup, const AttentionChoice& choice,
                                  std::optional<int> prompt_length) {
  const AttentionMode mode = choice.mode.value_or(setup.modes.front());
  if (!setup.Offers(mode)) {
    return InvalidArgument("this group does not offer ", NameOf(mode),
                           " attention; add it to the workers' --attention-modes");
  }
  ReadPlan plan{{mode}};
  if (mode != AttentionMode::kSkim) return plan;

  const AttentionRule& rule = *std::ranges::find_if(setup.rules, &AttentionRule::summarizes);
  const int opening = choice.opening <= kMaxSkimSinks ? choice.opening : 0;
  plan.rule.sinks = std::min(RoundUp(std::max(rule.sinks, opening), rule.block),
                             kMaxSkimSinks / rule.block * rule.block);
  if (prompt_length) {
    const int question = choice.question <= kMaxSkimQuestion ? choice.question : 0;
    plan.skim_end = std::max(0, *prompt_length - std::max(setup.skim_tail, question));
  }
  return plan;
}

absl::StatusOr<ReadPlan> PlanRead(const Setup& setup, const Request& request) {
  // With nothing to answer or score, a tail would only be read again by the first question.
  if (request.max_tokens == 0 && !request.score_prompt) return PlanRead(setup, request.attention);
  const int known = static_cast<int>(request.tokens.size());
  return PlanRead(setup, request.attention, known - std::clamp(request.resumed, 0, known));
}

EngineInfo LimitedTo(EngineInfo info, ReadRule read, const Setup& setup, const MemoryPlan& memory) {
  info.max_context = setup.ContextFor(read.mode);
  info.max_sequence =
      std::min(info.max_context, LongestSequence(memory.pools, memory.page_ids, read));
  return info;
}

}  // namespace longleaf
