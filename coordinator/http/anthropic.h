// Anthropic's Messages API; see docs/anthropic.md.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/http/dialect.h"

namespace longleaf {

// `id` is the answer's.
absl::StatusOr<Completion> ParseMessages(std::string_view body, std::string_view id);

// The body of count_tokens. A `model` other than `served` is NOT_FOUND.
absl::StatusOr<v1::TokenizeRequest> ParseTokenCount(std::string_view body, std::string_view served);

std::unique_ptr<AnswerWriter> MakeMessageWriter(std::string_view id, int max_tokens);

}  // namespace longleaf
