#include "coordinator/text/reply.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "coordinator/text/harmony.h"
#include "coordinator/text/scanning.h"

namespace longleaf {

std::vector<std::string> ReplyFormat::BareOpenings() const {
  if (calls == nullptr || !calls->marker_is_optional) return {};
  // Any bracket may open a free call. A held one must be told from a constrained answer.
  if (held == Held::kNothing) return {Cat(calls->open, calls->name_open).substr(0, 1)};
  std::vector<std::string> openings;
  for (const Tool& tool : tools) openings.push_back(Cat(calls->open, calls->CallHead(tool.name)));
  return openings;
}

bool ReplyFormat::IsMarker(std::string_view text) const {
  if (harmony) return IsHarmonyToken(text);
  if (reasoning != Reasoning::kNone && (text == tags.open || text == tags.close)) return true;
  return calls != nullptr && text.size() > 1 &&
         (text == calls->marker || text == Trim(calls->close));
}

bool ReplyFormat::Needs(std::string_view token) const {
  if (IsMarker(token)) return true;
  if (reasoning != Reasoning::kNone && tags.open.starts_with(token)) return true;
  if (calls == nullptr) return false;
  if (calls->arguments == ArgumentSyntax::kGemma && token == kGemmaQuote) return true;
  return std::ranges::any_of(
      std::array{calls->marker, calls->name_open, calls->id_open, calls->name_close,
                 calls->call_close, calls->close},
      [token](std::string_view text) { return text.find(token) != text.npos; });
}

void Reply::AddPiece(ToolCall piece) {
  if (!call_pieces.empty() && call_pieces.back().index == piece.index) {
    call_pieces.back().arguments += piece.arguments;
  } else {
    call_pieces.push_back(std::move(piece));
  }
}

void Reply::Append(Reply more) {
  content += more.content;
  reasoning += more.reasoning;
  for (ToolCall& call : more.tool_calls) tool_calls.push_back(std::move(call));
  for (ToolCall& piece : more.call_pieces) AddPiece(std::move(piece));
}

}  // namespace longleaf
