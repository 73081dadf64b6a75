#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace longleaf {

// Cuts a stream of text before its first stop string: the one that ends first, and of those the
// longest, however the text is divided. Each stop costs time linear in the text. For one thread at
// a time.
class StopMatcher {
 public:
  // Empty strings never match.
  explicit StopMatcher(std::span<const std::string> stops);

  // Returns the text that is now known to lie before any stop, and holds back only what might
  // start one. After a match it returns nothing. Valid UTF-8 is never cut inside a character.
  std::string Add(std::string_view text);

  // Whether Add(text) would find a stop.
  bool WouldMatch(std::string_view text) const;

  // Releases what was held back, when the stream ends for another reason.
  std::string Finish();

  // The index of the stop that matched.
  std::optional<size_t> match() const { return match_; }

 private:
  // A Knuth-Morris-Pratt automaton.
  struct Stop {
    explicit Stop(std::string stop);
    size_t Next(size_t state, char byte) const;

    std::string text;
    std::vector<size_t> border;  // For each prefix, its longest proper suffix that is a prefix too.
    size_t matched = 0;
  };

  std::vector<Stop> stops_;
  std::string held_;
  std::optional<size_t> match_;
};

}  // namespace longleaf
