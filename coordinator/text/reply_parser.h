// Splits an assistant's reply into content, reasoning and tool calls as it streams.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/text/call_parser.h"
#include "coordinator/text/harmony.h"
#include "coordinator/text/reply.h"

namespace longleaf {

// However the text is cut into pieces, the results add up to the same reply; pieces of valid UTF-8
// give valid UTF-8. A malformed or unfinished call comes back as content, though pieces of it may
// have gone out. Only the space around reasoning and calls is dropped.
// One parser serves one reply, from one thread at a time.
class ReplyParser {
 public:
  // The format outlives it.
  explicit ReplyParser(const ReplyFormat& format);

  Reply Feed(std::string_view text);

  // The space at the end of the content so far, which is held back since a call may follow.
  std::string_view held_space() const;
  bool in_reasoning() const;

  // Releases what was held back. Call it once, last.
  Reply Finish();

 private:
  enum class State : uint8_t { kStart, kReasoning, kAfterReasoning, kContent, kCalls, kAfterCalls };

  void Put(char byte);
  bool MatchMarker();
  void Emit(char byte);
  bool IsPadding(char byte);
  void EndCalls();

  const ReplyFormat& format_;
  const std::vector<std::string> bare_openings_;
  CallParser calls_;
  std::optional<HarmonyParser> harmony_;  // If set, it takes every byte.
  State state_;
  Reply reply_;         // Not yet returned.
  std::string space_;   // Held until what follows shows whether it is padding.
  std::string marker_;  // The start of what may be a marker.
  bool has_reasoning_ = false;
  bool in_answer_tags_ = false;
  int breaks_ = 0;  // After the reasoning.
};

}  // namespace longleaf
