#include "coordinator/contexts/splice.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace longleaf {
namespace {

// memmem takes linear time on any text, which string_view's search does not.
size_t Find(std::string_view whole, std::string_view part, size_t from) {
  const void* found = memmem(whole.data() + from, whole.size() - from, part.data(), part.size());
  return found == nullptr ? whole.npos : static_cast<const char*>(found) - whole.data();
}

bool IsInsideCharacter(std::string_view text, size_t offset) {
  return offset < text.size() && (text[offset] & 0xC0) == 0x80;
}

absl::StatusOr<Tokens> Encode(const std::string& text, const Prompter& prompter) {
  absl::StatusOr<Prompt> prompt = prompter.Encode({.text = &text, .add_special = false}, {});
  if (!prompt.ok()) return WithField(prompt.status(), "new_text");
  return std::move(prompt->tokens);
}

}  // namespace

void Splice::Apply(Tokens& context) const {
  const auto first = context.begin() + static_cast<ptrdiff_t>(begin);
  const auto last = context.begin() + static_cast<ptrdiff_t>(end);
  context.insert(context.erase(first, last), tokens.begin(), tokens.end());
}

absl::StatusOr<TextRange> FindText(const Tokens& tokens, std::string_view text,
                                   const Tokenizer& tokenizer) {
  std::string whole;
  for (const int32_t id : tokens) whole += tokenizer.TokenBytes(id);
  const size_t first = Find(whole, text, 0);
  if (first == whole.npos) return InvalidField("text", "is not in the context");
  if (Find(whole, text, first + 1) != whole.npos) {
    return InvalidField("text", "is in the context more than once; give more of what is around it");
  }
  const size_t last = first + text.size();

  // `from` and `to` are the offsets, in bytes, of the range's ends.
  TextRange range;
  const auto size = [&](size_t index) { return tokenizer.TokenBytes(tokens[index]).size(); };
  size_t from = 0;
  while (from + size(range.begin) <= first) from += size(range.begin++);
  size_t to = from;
  for (range.end = range.begin; to < last;) to += size(range.end++);
  if ((from < first && tokenizer.IsSpecial(tokens[range.begin])) ||
      (to > last && tokenizer.IsSpecial(tokens[range.end - 1]))) {
    return InvalidField("text", "begins or ends inside a special token");
  }
  while (range.begin > 0 && IsInsideCharacter(whole, from)) from -= size(--range.begin);
  while (IsInsideCharacter(whole, to)) to += size(range.end++);
  range.before = whole.substr(from, first - from);
  range.after = whole.substr(last, to - last);
  return range;
}

absl::StatusOr<Tokens> EncodeInside(const std::string& text, const Prompter& prompter) {
  if (text.empty()) return Tokens();
  if (prompter.tokenizer().drops_leading_space()) {
    // A line end takes the space, and such tokenizers merge it with nothing that follows.
    ASSIGN_OR_RETURN(const Tokens lead, Encode("\n", prompter));
    ASSIGN_OR_RETURN(const Tokens led, Encode("\n" + text, prompter));
    const auto [in_lead, rest] = std::ranges::mismatch(lead, led);
    if (in_lead == lead.end()) return Tokens(rest, led.end());
  }
  return Encode(text, prompter);
}

}  // namespace longleaf
