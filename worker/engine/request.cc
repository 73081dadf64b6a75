#include "worker/engine/request.h"

#include <cmath>

#include "base/status.h"
#include "kernels/sampling.h"

namespace longleaf {
namespace {

absl::Status CheckToken(const char* where, int32_t token, int vocabulary) {
  if (token >= 0 && token < vocabulary) return absl::OkStatus();
  return InvalidArgument("token id ", token, " in ", where, " is outside the vocabulary; ids run ",
                         "from 0 to ", vocabulary - 1);
}

absl::Status CheckNumber(const char* name, float value, float least, float most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return InvalidArgument(name, " is ", value, "; it must be from ", least, " to ", most);
}

absl::Status CheckSampling(const Sampling& sampling, int vocabulary) {
  constexpr float kHuge = 1e30F;
  RETURN_IF_ERROR(CheckNumber("temperature", sampling.temperature, 0, kHuge));
  RETURN_IF_ERROR(CheckNumber("top_k", static_cast<float>(sampling.top_k), 0, kHuge));
  RETURN_IF_ERROR(CheckNumber("top_p", sampling.top_p, 0, 1));
  RETURN_IF_ERROR(CheckNumber("min_p", sampling.min_p, 0, 1));
  RETURN_IF_ERROR(CheckNumber("repetition_penalty", sampling.repetition_penalty, 1 / kHuge, kHuge));
  RETURN_IF_ERROR(CheckNumber("presence_penalty", sampling.presence_penalty, -kHuge, kHuge));
  RETURN_IF_ERROR(CheckNumber("frequency_penalty", sampling.frequency_penalty, -kHuge, kHuge));
  for (const LogitBias& bias : sampling.logit_bias) {
    RETURN_IF_ERROR(CheckToken("logit_bias", bias.token, vocabulary));
    RETURN_IF_ERROR(CheckNumber("a logit_bias", bias.bias, -INFINITY, kHuge));
  }
  return absl::OkStatus();
}

absl::Status CheckLength(const Request& request, const EngineInfo& info) {
  const int64_t size = std::ssize(request.tokens);
  if (size == 0) return InvalidArgument("the prompt is empty; give at least one token");
  if (request.max_tokens < 0 || request.min_tokens < 0 || request.resumed < 0 ||
      request.resumed >= size || request.resumed > request.max_tokens) {
    return InvalidArgument("max_tokens, min_tokens and the resumed count are inconsistent");
  }
  const int64_t needed = size + (request.max_tokens > 0 && request.resumed == 0 ? 1 : 0);
  if (needed > info.max_context) {
    return InvalidArgument("the prompt has ", size, " tokens, and the context holds ",
                           info.max_context, " with the answer; shorten it or raise --max-context");
  }
  if (needed > info.max_sequence) {
    return InvalidArgument("the prompt has ", size, " tokens, and the KV pools hold ",
                           info.max_sequence,
                           " with the answer; shorten it, or raise --device-kv or --host-kv");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRequest(const Request& request, const EngineInfo& info) {
  RETURN_IF_ERROR(CheckLength(request, info));
  for (const int32_t token : request.tokens) {
    RETURN_IF_ERROR(CheckToken("the prompt", token, info.vocabulary));
  }
  for (const int32_t token : request.stop_tokens) {
    RETURN_IF_ERROR(CheckToken("the stop ids", token, info.vocabulary));
  }
  if (request.grammar && request.stop_tokens.empty()) {
    return InvalidArgument("a constraint needs an end token, and the model has none");
  }
  RETURN_IF_ERROR(CheckNumber("logprobs", static_cast<float>(request.logprobs.value_or(0)), 0,
                              kMaxTopLogprobs));
  return CheckSampling(request.sampling, info.vocabulary);
}

}  // namespace longleaf
