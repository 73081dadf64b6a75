// The bodies of OpenAI's completions and chat completions, and of vLLM's tokenizer routes, as the
// coordinator's requests. Errors name the body's field, for FieldOf.
#pragma once

#include <string_view>

#include "coordinator/http/shared_fields.h"

namespace longleaf {

inline constexpr size_t kMaxPrompts = 256;

// `id` is the answer's.
absl::StatusOr<Completion> ParseCompletion(std::string_view body, std::string_view id);
absl::StatusOr<Completion> ParseChatCompletion(std::string_view body, std::string_view id);

// A `model` other than `served` is NOT_FOUND.
absl::StatusOr<v1::TokenizeRequest> ParseTokenize(std::string_view body, std::string_view served);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenize(std::string_view body,
                                                      std::string_view served);

// `messages`, with the tools and the template's options.
v1::Chat ReadChat(Field& body);

// What the Responses API has in common with chat completions.

// `tool_choice`, `parallel_tool_calls` and `chat_template_kwargs`.
void ReadChatOptions(Field& body, v1::Chat& chat);
// `format` has the type, and `described` the schema if the type is json_schema.
void ReadResponseFormat(Field& format, Field described, std::string_view name,
                        Completion& completion);
// Passes over the hints, and the features that are turned off. Call it last.
void IgnoreOpenAiHints(Field& body);

}  // namespace longleaf
