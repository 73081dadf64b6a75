#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace longleaf {

// An earlier place where a sequence's last tokens appeared.
struct Occurrence {
  int next = 0;     // The position of the token that followed.
  int matched = 0;  // How many tokens agree, up to kLongestMatch.
};

// Finds earlier occurrences of a growing sequence's end, in time that does not grow with it.
class SuffixIndex {
 public:
  static constexpr int kLongestMatch = 32;

  // `tokens` starts with those of earlier calls.
  std::vector<Occurrence> Find(std::span<const int32_t> tokens);

 private:
  // The long order finds a passage however common its last words are; the short ones find anything.
  static constexpr std::array kOrders = {8, 3, 1};

  // Hash chains over the n-grams of one order, newest first. Links are positions past an n-gram.
  struct Chains {
    std::vector<int32_t> heads;
    std::vector<int32_t> earlier;
  };

  void Extend(std::span<const int32_t> tokens);
  size_t Bucket(std::span<const int32_t> tokens, int end, int order) const;

  std::array<Chains, kOrders.size()> chains_;
  int indexed_ = 0;
};

}  // namespace longleaf
