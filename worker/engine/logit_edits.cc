#include "worker/engine/logit_edits.h"

namespace longleaf {

LogitEdits::LogitEdits(const Request& request)
    : request_(request),
      penalises_(request.sampling.repetition_penalty != 1 ||
                 request.sampling.presence_penalty != 0 ||
                 request.sampling.frequency_penalty != 0) {
  const std::span<const int32_t> tokens = request.tokens;
  for (const LogitBias& bias : request.sampling.logit_bias) tokens_[bias.token].bias = bias.bias;
  // Under a grammar the mask does this, since a stop token may be all that is allowed.
  if (request.min_tokens > 0 && !request.grammar) {
    for (const int32_t token : request.stop_tokens) tokens_[token].stops = true;
  }
  if (request.sampling.repetition_penalty != 1) {
    for (const int32_t token : tokens.first(tokens.size() - request.resumed)) {
      tokens_[token].in_prompt = true;
    }
  }
  for (const int32_t token : tokens.last(request.resumed)) AddOutput(token);
}

void LogitEdits::AddOutput(int32_t token) { Count(token, +1); }

void LogitEdits::Count(int32_t token, int change) {
  outputs_ += change;
  if (penalises_) tokens_[token].outputs += change;
}

void LogitEdits::Write(std::span<const int32_t> path, std::vector<LogitEdit>& edits) {
  const Sampling& sampling = request_.sampling;
  for (const int32_t token : path) Count(token, +1);
  for (const auto& [token, history] : tokens_) {
    LogitEdit edit{.token = token, .bias = history.bias};
    if (history.in_prompt || history.outputs > 0) edit.penalty = sampling.repetition_penalty;
    if (history.outputs > 0) {
      edit.bias -= sampling.presence_penalty +
                   sampling.frequency_penalty * static_cast<float>(history.outputs);
    }
    if (history.stops && outputs_ < request_.min_tokens) edit.bias = -INFINITY;
    if (edit.penalty != 1 || edit.bias != 0) edits.push_back(edit);
  }
  for (const int32_t token : path) Count(token, -1);
}

}  // namespace longleaf
