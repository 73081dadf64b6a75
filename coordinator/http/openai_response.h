// The coordinator's answers and errors in OpenAI's form.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "coordinator/http/exchange.h"
#include "coordinator/http/openai_request.h"

namespace longleaf {

// Bytes that are not UTF-8 become U+FFFD.
std::string Dump(const Json& json);

// The status code, field and retry hint of `error`, whose field has its HTTP name already.
HttpResponse ErrorResponse(const absl::Status& error);

// Writes one request's answer, whole or as events, by the same code so that the two agree.
// For one thread at a time.
class AnswerWriter {
 public:
  AnswerWriter(const AnswerStyle& style, size_t prompts, std::string_view id, int64_t created);

  // Takes one answer for each prompt.
  std::string Whole(std::span<const v1::GenerateResponse> answers);

  // The server-sent events for the next piece of a prompt's answer; perhaps none.
  std::string Events(size_t prompt, const v1::GenerateResponse& piece);
  // Those that end the stream.
  std::string LastEvents() const;

 private:
  // What has been written of a choice.
  struct Written {
    size_t characters = 0;
    int calls = 0;
  };

  void Absorb(size_t prompt, const v1::GenerateResponse& piece);
  Json Envelope(Json choices) const;
  void AddTotals(Json& envelope) const;
  Json Choice(size_t prompt, const v1::Choice& choice);
  Json Message(const v1::Choice& choice, bool first, Written& written) const;

  const AnswerStyle style_;
  const std::string id_;
  const int64_t created_;
  std::string model_;
  // For each prompt: its seed, ids and scores, and later its usage and context.
  std::vector<v1::GenerateResponse> prompts_;
  std::map<size_t, Written> written_;  // By choice index.
};

}  // namespace longleaf
