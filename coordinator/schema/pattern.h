// Regular expressions, rewritten in the few forms that xgrammar reads as other engines do. Left to
// itself it would pass over misplaced anchors, take unknown escapes for letters, and let a quote
// into a JSON string.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace longleaf {

// How many characters, or how many times.
struct Count {
  static constexpr int64_t kAny = std::numeric_limits<int32_t>::max();

  int64_t least = 0;
  int64_t most = kAny;

  bool operator==(const Count&) const = default;
};

// For a whole answer. Both functions take valid UTF-8.
absl::StatusOr<std::string> TranslateRegex(std::string_view regex);

// For a JSON string of that length. The result matches no character that JSON would escape.
absl::StatusOr<std::string> TranslatePattern(std::string_view pattern, Count length);

}  // namespace longleaf
