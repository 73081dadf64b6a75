// UTF-8 and the few Unicode properties that tokenizers use.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace longleaf::unicode {

inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// The length of the longest prefix that is valid UTF-8.
size_t ValidPrefix(std::string_view bytes);

// Appends `bytes` with U+FFFD for each broken character, as the Unicode standard recommends.
// Stops before a last character that more bytes could complete. Returns how many bytes it took.
size_t AppendRepaired(std::string_view bytes, std::string& out);

// The rest needs valid UTF-8, and FirstChar and LastChar need a text that is not empty.

inline std::string_view FirstChar(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  return text.substr(0, lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4);
}

std::string_view LastChar(std::string_view text);
char32_t CodePoint(std::string_view character);
void Append(char32_t code_point, std::string& out);

bool IsSpace(std::string_view character);
bool IsWordChar(std::string_view character);

struct NormalForm {
  bool compose;
  bool compatibility;
};

std::string Normalize(std::string_view text, NormalForm form);

}  // namespace longleaf::unicode
