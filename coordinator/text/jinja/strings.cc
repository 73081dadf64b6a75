#include "coordinator/text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "coordinator/text/jinja/limits.h"

namespace longleaf::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr int32_t kReplacementCharacter = 0xFFFD;

Character LastCharacter(std::string_view text) {
  for (size_t size = 1; size <= std::min<size_t>(4, text.size()); ++size) {
    std::string_view tail = text.substr(text.size() - size);
    const Character last = TakeCharacter(tail);
    if (tail.empty() && (size > 1 || last.code != kReplacementCharacter)) return last;
  }
  return {kReplacementCharacter, text.substr(text.size() - 1)};
}

template <class Predicate>
std::string_view StripIf(std::string_view text, Ends ends, Predicate unwanted) {
  const size_t size = text.size();
  if (ends != Ends::kRight) {
    std::string_view rest = text;
    while (!rest.empty() && unwanted(TakeCharacter(rest))) text = rest;
  }
  while (ends != Ends::kLeft && !text.empty()) {
    const Character last = LastCharacter(text);
    if (!unwanted(last)) break;
    text.remove_suffix(last.bytes.size());
  }
  Budget::SpendOnText(size - text.size());
  return text;
}

std::string Reversed(std::string_view text) {
  Budget::SpendOnText(text.size());
  return {text.rbegin(), text.rend()};
}

bool IsLineBreak(int32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

bool StartsWordAfter(int32_t code, Case style) {
  if (style == Case::kTitle) return utf8proc_tolower(code) == utf8proc_toupper(code);
  if (style != Case::kTitleWords) return style == Case::kUpper;
  return IsSpace(code) || std::u32string_view(U"-({[<").find(code) != kNowhere;
}

}  // namespace

Character TakeCharacter(std::string_view& text) {
  int32_t code = static_cast<uint8_t>(text[0]);
  utf8proc_ssize_t size = 1;
  if (code >= 0x80) {
    size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), text.size(), &code);
    if (size < 1) {
      code = kReplacementCharacter;
      size = 1;
    }
  }
  const Character first{code, text.substr(0, size)};
  text.remove_prefix(size);
  return first;
}

void AppendCharacter(std::string& out, int32_t code) {
  uint8_t bytes[4];
  out.append(bytes, bytes + utf8proc_encode_char(code, bytes));
}

size_t CountCharacters(std::string_view text) {
  Budget::SpendOnText(text.size());
  size_t count = 0;
  for (; !text.empty(); ++count) TakeCharacter(text);
  return count;
}

std::string_view DropCharacters(std::string_view text, size_t count) {
  for (; count > 0 && !text.empty(); --count) TakeCharacter(text);
  return text;
}

bool IsSpace(int32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
  return IsLineBreak(code) || utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

bool IsPrintable(int32_t code) {
  if (code < 0x80) return code >= ' ' && code != 0x7F;
  const utf8proc_category_t category = utf8proc_category(code);
  // Separators and controls are the last categories.
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

std::string_view Strip(std::string_view text, Ends ends) {
  return StripIf(text, ends, [](Character c) { return IsSpace(c.code); });
}

std::string_view Strip(std::string_view text, Ends ends, std::string_view characters) {
  return StripIf(text, ends, [&](Character c) { return Find(characters, c.bytes) != kNowhere; });
}

size_t Find(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (part.size() > text.size()) return kNowhere;
  const auto* found =
      static_cast<const char*>(memmem(text.data(), text.size(), part.data(), part.size()));
  Budget::SpendOnText(found == nullptr ? text.size() : found - text.data() + part.size());
  return found == nullptr ? kNowhere : found - text.data();
}

size_t FindLast(std::string_view text, std::string_view part) {
  const size_t from_end = Find(Reversed(text), Reversed(part));
  return from_end == kNowhere ? kNowhere : text.size() - from_end - part.size();
}

Pieces Split(std::string_view text, std::string_view separator, int64_t limit) {
  if (separator.empty()) Fail("the separator is empty");
  Pieces pieces;
  while (std::ssize(pieces) != limit) {
    const size_t end = Find(text, separator);
    if (end == kNowhere) break;
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(end + separator.size());
  }
  pieces.push_back(text);
  return pieces;
}

Pieces SplitFromRight(std::string_view text, std::string_view separator, int64_t limit) {
  const std::string mirror = Reversed(text);
  Pieces pieces = Split(mirror, Reversed(separator), limit);
  for (std::string_view& piece : pieces) {
    piece = text.substr(text.size() - (piece.data() - mirror.data()) - piece.size(), piece.size());
  }
  std::reverse(pieces.begin(), pieces.end());
  return pieces;
}

Pieces SplitAtSpace(std::string_view text, int64_t limit) {
  Pieces pieces;
  while (!(text = Strip(text, Ends::kLeft)).empty()) {
    const bool last = std::ssize(pieces) == limit;
    const std::string_view rest =
        StripIf(text, Ends::kLeft, [last](Character c) { return last || !IsSpace(c.code); });
    pieces.push_back(text.substr(0, text.size() - rest.size()));
    text = rest;
  }
  return pieces;
}

Pieces SplitLines(std::string_view text, bool keep_ends) {
  Pieces lines;
  while (!text.empty()) {
    std::string_view rest =
        StripIf(text, Ends::kLeft, [](Character c) { return !IsLineBreak(c.code); });
    const size_t size = text.size() - rest.size();
    rest = DropCharacters(rest, rest.starts_with("\r\n") ? 2 : 1);
    lines.push_back(text.substr(0, keep_ends ? text.size() - rest.size() : size));
    text = rest;
  }
  return lines;
}

std::string Replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t limit) {
  std::string out;
  for (int64_t done = 0; done != limit; ++done) {
    const size_t start = Find(text, from);
    if (start == kNowhere) break;
    Append(out, text.substr(0, start));
    Append(out, to);
    text.remove_prefix(start + from.size());
    if (text.empty()) break;
    if (from.empty()) out += TakeCharacter(text).bytes;
  }
  Append(out, text);
  return out;
}

std::string ChangeCase(std::string_view text, Case to) {
  constexpr int32_t kSharpS = 0xDF;
  Budget::SpendOnText(text.size());
  std::string out;
  for (bool upper = to != Case::kLower; !text.empty();) {
    const int32_t code = TakeCharacter(text).code;
    if (upper && code == kSharpS) {
      out += to == Case::kUpper || to == Case::kTitleWords ? "SS" : "Ss";
    } else {
      AppendCharacter(out, upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
    }
    upper = StartsWordAfter(code, to);
  }
  return out;
}

std::string EscapeHtml(std::string_view text) {
  std::string out = Replace(text, "&", "&amp;");
  out = Replace(Replace(out, "<", "&lt;"), ">", "&gt;");
  return Replace(Replace(out, "'", "&#39;"), "\"", "&#34;");
}

}  // namespace longleaf::jinja
