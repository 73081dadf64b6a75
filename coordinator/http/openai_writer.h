// The coordinator's answers as OpenAI's completions and chat completions.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "coordinator/http/dialect.h"

namespace longleaf {

// What a request says about the form of its answer.
struct AnswerStyle {
  bool chat = false;
  bool stream = false;
  bool include_usage = false;
  int choices = 1;  // For each prompt.
  bool echo = false;
  bool logprobs = false;
  bool prompt_logprobs = false;  // In a field of their own.
  bool token_ids = false;
  bool tokens_as_ids = false;  // In log-probabilities.
};

// Writes a whole answer and its events by the same code, so that the two agree.
class CompletionWriter final : public AnswerWriter {
 public:
  CompletionWriter(const AnswerStyle& style, size_t prompts, std::string_view id);

  std::string Whole(std::span<const v1::GenerateResponse> answers) override;
  std::string Events(size_t prompt, const v1::GenerateResponse& piece) override;
  std::string LastEvents() override;
  std::string ErrorEvents(const HttpError& error) override;

 private:
  void Absorb(size_t prompt, const v1::GenerateResponse& piece);
  Json Envelope(Json choices) const;
  void AddTotals(Json& envelope) const;
  Json Choice(size_t prompt, const v1::Choice& choice);
  Json Message(const v1::Choice& choice, bool first) const;

  const AnswerStyle style_;
  const std::string id_;
  const int64_t created_;
  std::string model_;
  // For each prompt: its seed, ids and scores, and later its usage and context.
  std::vector<v1::GenerateResponse> prompts_;
  // For each choice that has begun, by index: the offset of its next token's text.
  std::map<size_t, size_t> characters_;
};

}  // namespace longleaf
