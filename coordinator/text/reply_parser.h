// Splits an assistant's reply into content, reasoning and tool calls as it streams.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace longleaf {

enum class ToolFormat {
  kNone,
  kHermes,  // <tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen writes.
  kLlama3,  // {"name": ..., "parameters": ...}, opening the reply or after <|python_tag|>.
};

enum class Reasoning {
  kNone,
  kMayOpen,  // The reply may start with the opening tag.
  kOpen,     // The prompt ends inside the reasoning.
};

struct ReasoningTags {
  std::string_view open;
  std::string_view close;
  bool closes_alone = false;  // A reply with no reasoning starts with `close`.
};

inline constexpr ReasoningTags kThinkTags{"<think>", "</think>"};
inline constexpr ReasoningTags kMiniMaxTags{"<mm:think>", "</mm:think>", true};

// What to look for in a reply. With the default, all text is content and none is held back.
struct ReplyFormat {
  ToolFormat tools = ToolFormat::kNone;
  Reasoning reasoning = Reasoning::kNone;
  ReasoningTags tags = kThinkTags;
};

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object.

  bool operator==(const ToolCall&) const = default;
};

// A whole reply, or what one piece of text adds to it.
struct Reply {
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;

  bool empty() const { return content.empty() && reasoning.empty() && tool_calls.empty(); }
  void Append(Reply more);
  bool operator==(const Reply&) const = default;
};

// However the text is cut into pieces, the results add up to the same reply; pieces of valid UTF-8
// give valid UTF-8. A call appears whole, once it has closed, and a malformed or unfinished one
// comes back as content. Only the space around reasoning and calls is dropped.
// One parser serves one reply, from one thread at a time.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  Reply Feed(std::string_view text);

  // The space at the end of the content so far, which is held back since a call may follow.
  std::string_view held_space() const;

  bool in_reasoning() const { return state_ == State::kReasoning; }

  // Releases what was held back. Call it once, last.
  Reply Finish();

 private:
  enum class State { kStart, kReasoning, kAfterReasoning, kContent, kCall, kAfterCall };

  void PutText(char byte);
  bool MatchMarker();
  void Emit(char byte);
  void PutCall(char byte);
  void CloseCall(std::string_view json);
  void AbandonCall();

  ReplyFormat format_;
  State state_;
  Reply reply_;         // Not yet returned.
  std::string space_;   // Held until what follows shows whether it is padding.
  std::string marker_;  // The start of what may be a marker.
  bool has_reasoning_ = false;

  std::string call_;  // From the opening marker on.
  size_t json_start_ = 0;
  int64_t braces_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

// The text that commits the model to a call: of `function`, or of any tool if that is empty.
// Append it to the prompt, and feed it to the parser ahead of the model's text.
// Fails if the format has no tool calls.
absl::StatusOr<std::string> ForcedCallPrefix(ReplyFormat format, std::string_view function = {});

}  // namespace longleaf
