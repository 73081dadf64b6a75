// OpenAI's request bodies as the coordinator's requests. This checks shapes and types; the
// coordinator checks values. Errors name the body's field, for FieldOf.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/longleaf.pb.h"

namespace longleaf {

inline constexpr size_t kMaxPrompts = 256;

// What a request says about the form of its answer.
struct AnswerStyle {
  bool chat = false;
  bool stream = false;
  bool include_usage = false;
  int choices = 1;  // For each prompt.
  bool logprobs = false;
  bool token_ids = false;
  bool tokens_as_ids = false;  // In log-probabilities.
  bool one_call = false;
  bool says_max_completion_tokens = false;
};

struct Completion {
  std::vector<v1::GenerateRequest> requests;  // One for each prompt; at least one.
  AnswerStyle style;
};

absl::StatusOr<Completion> ParseCompletion(std::string_view body);
absl::StatusOr<Completion> ParseChatCompletion(std::string_view body);

// A `model` other than `served` is NOT_FOUND.
absl::StatusOr<v1::TokenizeRequest> ParseTokenize(std::string_view body, std::string_view served);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenize(std::string_view body,
                                                      std::string_view served);

// Renames the field of one of the coordinator's errors to what the body calls it.
absl::Status WithHttpField(const absl::Status& error, const AnswerStyle& style);

}  // namespace longleaf
