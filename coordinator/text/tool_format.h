// How each family of models writes its tool calls. One row drives detection, the parser and the
// grammar.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace longleaf {

// How a call's arguments are written. Each has a reader in CallParser and a style in the grammar.
enum class ArgumentSyntax : uint8_t {
  kJson,
  kQwenXml,     // <parameter=KEY>, then raw text for a string and JSON for anything else.
  kMiniMaxXml,  // <KEY>, with objects and arrays as nested elements.
  kGemma,       // JSON with bare keys, and with raw strings between kGemmaQuote.
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// Where a reply's second call goes. The format's `separator` comes before it.
enum class NextCall : uint8_t { kNewBlock, kSameBlock, kNever };

//   block: marker open call... close
//   call:  name_open NAME name_close ARGUMENTS call_close
// The texts are the template's own. The parser takes other spacing too.
struct ToolFormat {
  std::string_view name;
  // A template has this format if its source, less any backslashes, holds all of these.
  std::array<std::string_view, 3> signs;

  std::string_view marker;
  bool marker_is_optional = false;
  std::string_view open;
  std::string_view name_open;
  std::string_view id_open;     // This and an id may follow the name.
  std::string_view name_close;  // If empty, the name ends at the arguments' brace.
  ArgumentSyntax arguments = ArgumentSyntax::kJson;
  std::string_view call_close;
  std::string_view close;
  NextCall next_call = NextCall::kNewBlock;
  std::string_view separator;
  bool short_ids = false;  // The template takes only ids of kShortIdSize letters and digits.
  // The template puts a message's text after the results of its calls, and ends the turn there.
  bool text_comes_last = false;
  // Replies are Harmony's messages. The texts above then give only the template's form of a call.
  bool harmony = false;
  std::string_view end_token;  // The model awaits its results with this. Some configs lack it.

  // Whether the whole call is a JSON object, whose members may then come in any order.
  bool call_is_json() const { return name_open.starts_with('{'); }
  // What shows that a name has ended, unless the call is JSON.
  std::string_view NameEnd() const;
  // A tool's name as a call has it.
  std::string Spell(std::string_view tool) const;
  // A call up to its arguments.
  std::string CallHead(std::string_view tool) const;
};

inline constexpr size_t kShortIdSize = 9;
inline constexpr size_t kMaxCallNameBytes = 256;

std::span<const ToolFormat> ToolFormats();

// Each gives null if there is none.
const ToolFormat* FindToolFormat(std::string_view name);
const ToolFormat* DetectToolFormat(std::string_view template_source);

// Appends what would stand between a JSON string's quotes. The text may be cut inside a character.
void AppendJsonEscaped(std::string& out, std::string_view text);
std::string QuoteJson(std::string_view text);

}  // namespace longleaf
