// A dialect is one vendor's way to ask for an answer. Each is only a function from a body to a
// Completion; Relay does the rest for all of them.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"
#include "coordinator/http/exchange.h"
#include "proto/longleaf.pb.h"

namespace longleaf {

// Writes one request's answer: either Whole, or any number of Events and then LastEvents or
// ErrorEvents. For one thread at a time.
class AnswerWriter {
 public:
  virtual ~AnswerWriter() = default;

  // Takes one answer for each prompt.
  virtual std::string Whole(std::span<const v1::GenerateResponse> answers) = 0;

  // The server-sent events for the next piece of a prompt's answer; perhaps none.
  virtual std::string Events(size_t prompt, const v1::GenerateResponse& piece) = 0;
  virtual std::string LastEvents() = 0;
  virtual std::string ErrorEvents(const HttpError& error) = 0;

  // What it holds until the end of the answer, and must then print or store.
  virtual size_t kept_bytes() const { return 0; }
};

// What a body calls the coordinator's fields. The names are literals.
struct FieldNames {
  std::string_view prompt = "prompt";
  std::string_view max_tokens = "max_tokens";
  std::string_view stop = "stop";
  std::string_view logprobs = "logprobs";
  std::string_view prompt_logprobs = "echo";
  std::string_view reasoning_effort = "reasoning_effort";
  std::string_view constraint;
};

struct Completion {
  std::vector<v1::GenerateRequest> requests;  // One for each prompt; at least one.
  bool stream = false;
  FieldNames names;
  std::unique_ptr<AnswerWriter> writer;
};

// Renames the field of one of the coordinator's errors to what the body calls it.
absl::Status WithHttpField(const absl::Status& error, const FieldNames& names);

// The field of `error` has its HTTP name already.
HttpError ToHttpError(const absl::Status& error, const std::string& request_id);

// Under the names that OpenAI's clients and Anthropic's look for.
HttpHeaders IdHeaders(const std::string& request_id);

// Bytes that are not UTF-8 become U+FFFD.
std::string Dump(const Json& json);

// Adds a member, whose value is JSON text, to the text of an object that has one already.
void AddMember(std::string& object, std::string_view key, std::string_view value);
// The same for a value that is too long to copy: the object is put around it.
void AddLongMember(std::string& object, std::string_view key, std::string value);

// The text of a list, for one that as a tree would be many times its size.
std::string ListText(const auto& items, auto print) {
  std::string text = "[";
  for (const auto& item : items) (text += text.size() > 1 ? "," : "") += print(item);
  return std::move(text += ']');
}

std::string IdsText(const google::protobuf::RepeatedField<int32_t>& ids);

// Longleaf's own members, which every dialect's answer has.
void AddSeedAndContext(const v1::GenerateResponse& answer, Json& envelope);

}  // namespace longleaf
