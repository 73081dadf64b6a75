// What an assistant's reply is made of, and what to expect in one.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "coordinator/text/tool_format.h"

namespace longleaf {

enum class Reasoning : uint8_t {
  kNone,
  kMayOpen,  // The reply may start with the opening tag.
  kOpen,     // The prompt ends inside the reasoning.
};

struct ReasoningTags {
  std::string_view open;
  std::string_view close;
  bool closes_alone = false;  // A reply with no reasoning starts with `close`.
  // What the model may put around an answer that follows reasoning.
  std::string_view answer_open;
  std::string_view answer_close;
};

inline constexpr ReasoningTags kThinkTags{"<think>", "</think>"};
inline constexpr ReasoningTags kMiniMaxTags{"<mm:think>", "</mm:think>", true};
inline constexpr ReasoningTags kMistralTags{"[THINK]", "[/THINK]"};
inline constexpr ReasoningTags kGemmaTags{"<|channel>thought", "<channel|>", true};
inline constexpr ReasoningTags kGraniteTags{"<think>", "</think>", false, "<response>",
                                            "</response>"};

// A grammar allows this many line breaks between the reasoning and the answer.
inline constexpr int kMaxBreaksAfterReasoning = 2;

struct Tool {
  std::string name;
  Json parameters;  // A schema, or null.
  bool strict = false;
};

// How much of a reply a grammar holds. Reasoning is always free.
enum class Held : uint8_t {
  kNothing,
  kCalls,  // Free text may come before them.
  kAll,    // The reply is either calls or a constrained answer, in which nothing is a marker.
};

// What to look for in a reply. With the default, all text is content and none is held back.
struct ReplyFormat {
  const ToolFormat* calls = nullptr;
  Reasoning reasoning = Reasoning::kNone;
  ReasoningTags tags = kThinkTags;
  std::vector<Tool> tools;
  Held held = Held::kNothing;
  // The reply is Harmony's messages, and has no `tags`. It starts with a header, unless `reasoning`
  // is kNone: then the prompt ends inside the final message.
  bool harmony = false;

  // The texts with which a block of calls starts if the model leaves out the marker.
  std::vector<std::string> BareOpenings() const;
  // Whether the text opens or closes reasoning or calls.
  bool IsMarker(std::string_view text) const;
  // Whether the parser must see this special token, which would otherwise be hidden.
  bool Needs(std::string_view token) const;
};

// A call, or the next piece of one.
struct ToolCall {
  std::string name;  // Only in a call's first piece.
  std::string arguments;
  int index = 0;  // Counts the calls that were begun.

  bool operator==(const ToolCall&) const = default;
};

// A whole reply, or what one piece of text adds to it.
struct Reply {
  std::string content;
  std::string reasoning;
  // Those that are complete. Their arguments are a JSON object, and equal their pieces, joined.
  std::vector<ToolCall> tool_calls;
  std::vector<ToolCall> call_pieces;

  // Joins it to the last piece if they are of one call.
  void AddPiece(ToolCall piece);
  void Append(Reply more);
  bool operator==(const Reply&) const = default;
};

}  // namespace longleaf
