// Python's string operations on UTF-8. A byte that is not UTF-8 counts as one character.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace longleaf::jinja {

struct Character {
  int32_t code;
  std::string_view bytes;
};

// Removes the first character of `text`, which must have one.
Character TakeCharacter(std::string_view& text);
void AppendCharacter(std::string& out, int32_t code);
size_t CountCharacters(std::string_view text);
std::string_view DropCharacters(std::string_view text, size_t count);

bool IsSpace(int32_t code);
bool IsPrintable(int32_t code);

enum class Ends { kLeft, kRight, kBoth };
std::string_view Strip(std::string_view text, Ends ends = Ends::kBoth);
std::string_view Strip(std::string_view text, Ends ends, std::string_view characters);

// Byte offsets, found in linear time, or npos.
size_t Find(std::string_view text, std::string_view part);
size_t FindLast(std::string_view text, std::string_view part);

// A negative `limit` is none.
using Pieces = std::vector<std::string_view>;
Pieces Split(std::string_view text, std::string_view separator, int64_t limit = -1);
Pieces SplitFromRight(std::string_view text, std::string_view separator, int64_t limit);
Pieces SplitAtSpace(std::string_view text, int64_t limit = -1);
Pieces SplitLines(std::string_view text, bool keep_ends = false);
std::string Replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t limit = -1);

enum class Case {
  kLower,
  kUpper,
  kCapitalized,
  kTitle,      // str.title: a word starts after anything but a letter.
  kTitleWords  // The title filter: a word starts after a space, a hyphen or an opening bracket.
};
std::string ChangeCase(std::string_view text, Case to);

std::string EscapeHtml(std::string_view text);

}  // namespace longleaf::jinja
