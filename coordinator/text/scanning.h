// Small tools for the parsers of replies, which take one byte at a time.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace longleaf {

enum class Scan : uint8_t { kMore, kDone, kBroken };

inline std::string_view Trim(std::string_view text) {
  return StdView(absl::StripAsciiWhitespace(AbslView(text)));
}

// Some templates print these with Python's str().
inline std::string_view FromPython(std::string_view text) {
  return text == "True" ? "true" : text == "False" ? "false" : text == "None" ? "null" : text;
}

// Follows a JSON object or array just enough to tell its end from the same text inside a string.
class JsonScanner {
 public:
  // Broken only at a byte that JSON cannot have there.
  Scan Put(char byte) {
    if (in_string_) {
      if (byte == '\n') return Scan::kBroken;
      in_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
      return Scan::kMore;
    }
    constexpr std::string_view kPunctuation = "{}[]\":,+-. \t\r\n";
    if (!absl::ascii_isalnum(byte) && kPunctuation.find(byte) == kPunctuation.npos) {
      return Scan::kBroken;
    }
    in_string_ = byte == '"';
    depth_ += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    return depth_ > 0 ? Scan::kMore : Scan::kDone;
  }

  int64_t depth() const { return depth_; }
  bool in_string() const { return in_string_; }

 private:
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace longleaf
