// The fields that mean the same in every dialect. These check shapes and types; the coordinator
// checks values.
#pragma once

#include <string>
#include <string_view>

#include "coordinator/http/dialect.h"
#include "coordinator/http/fields.h"

namespace longleaf {

inline constexpr size_t kMaxParts = 4096;  // Of one message.
inline constexpr int64_t kExactInDouble = int64_t{1} << 53;
inline constexpr char kAnyObjectSchema[] = R"({"type":"object"})";

// A completion of one request, with the model, the sampling, `stream`, vLLM's constraints and
// Longleaf's own fields. It has no prompt or writer yet.
Completion ReadShared(Field& body);

// A string or a list of them.
void ReadStops(const Field& stop, v1::GenerateRequest& request);

// The request's constraint, for `field` to fill in. Refuses the field if another has done so.
// `name` is the field's path, as a literal.
v1::Constraint& ConstraintOf(const Field& field, std::string_view name, Completion& completion);

// Refuses a part of a message by name if its `type` is one of images, audio or video.
void RefuseMedia(const Field& type);

// The text of a string or of a list of text parts, which are joined by line ends.
std::string ReadContent(const Field& content);

void ReadIds(const Field& field, google::protobuf::RepeatedField<int32_t>& ids);

// Sets the `text` or the `tokens` of a request, unless the field is absent.
void ReadPrompt(const Field& prompt, auto& request) {
  if (prompt.json().is_array()) {
    ReadIds(prompt, *request.mutable_tokens()->mutable_ids());
  } else if (prompt) {
    request.set_text(prompt.Text());
  }
}

v1::Attention ReadAttention(const Field& attention);
// Null if unspecified.
Json AttentionName(v1::Attention attention);

// A `model` other than `served` is NOT_FOUND. For calls that the coordinator is not told it in.
void CheckModel(Field& body, std::string_view served);

}  // namespace longleaf
