// Harmony, in which gpt-oss answers. A reply is a row of messages:
//   <|start|>assistant HEADER <|message|> TEXT <|end|>
// The prompt holds the first start. A header names a channel and, for a call, a recipient.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "coordinator/text/call_parser.h"
#include "coordinator/text/reply.h"

namespace longleaf {
namespace harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
// Each of these ends a message's text.
inline constexpr std::array<std::string_view, 4> kEnds = {kEnd, "<|call|>", "<|return|>", kStart};

}  // namespace harmony

bool IsHarmonyToken(std::string_view text);

// Whether a prompt ends inside a message's text.
bool EndsInHarmonyText(std::string_view prompt);

// ReplyParser's work for such a reply. The analysis channel is reasoning, a message to a function
// is a call, and all else is content. Headers are dropped, and a line break parts two texts.
class HarmonyParser {
 public:
  // The format outlives it.
  explicit HarmonyParser(const ReplyFormat& format);

  void Put(char byte, Reply& reply);
  void Finish(Reply& reply);
  bool in_reasoning() const { return state_ == State::kReasoning; }

 private:
  enum class State : uint8_t { kHeader, kReasoning, kContent, kCall, kAfterCall };

  void PutHeader(char byte, Reply& reply);
  void StartMessage(std::string_view header, Reply& reply);
  std::string_view ToolIn(std::string_view header) const;
  void PutText(char byte, Reply& reply);
  void Emit(std::string_view text, Reply& reply);
  void EndCall(Reply& reply);

  const ReplyFormat& format_;
  CallParser calls_;
  State state_;
  std::string held_;            // A header, or the start of what may end a message.
  bool message_begun_ = false;  // Some of its text has gone out.
  bool has_reasoning_ = false;
  bool has_content_ = false;
};

}  // namespace longleaf
