#include "worker/draft/suffix_index.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace longleaf {
namespace {

constexpr int kLinksFollowed = 16;  // For each order.

}  // namespace

size_t SuffixIndex::Bucket(std::span<const int32_t> tokens, int end, int order) const {
  uint64_t hash = 0;
  for (const int32_t token : tokens.subspan(end - order, order)) {
    hash = (hash + static_cast<uint32_t>(token) + 1) * 0x9E3779B97F4A7C15;
  }
  return (hash >> 32) & (chains_[0].heads.size() - 1);
}

void SuffixIndex::Extend(std::span<const int32_t> tokens) {
  if (tokens.size() > chains_[0].heads.size()) {
    for (Chains& chains : chains_) chains.heads.assign(std::bit_ceil(tokens.size() + 256), 0);
    indexed_ = 0;
  }
  // The n-grams at the very end have nothing after them yet.
  for (size_t i = 0; i < kOrders.size(); ++i) {
    auto& [heads, earlier] = chains_[i];
    earlier.resize(tokens.size());
    for (int end = std::max(indexed_, kOrders[i]); end < std::ssize(tokens); ++end) {
      earlier[end] = std::exchange(heads[Bucket(tokens, end, kOrders[i])], end);
    }
  }
  indexed_ = static_cast<int>(tokens.size());
}

std::vector<Occurrence> SuffixIndex::Find(std::span<const int32_t> tokens) {
  Extend(tokens);
  const int size = static_cast<int>(tokens.size());
  std::vector<Occurrence> found;
  for (size_t i = 0; i < kOrders.size(); ++i) {
    if (size <= kOrders[i]) continue;
    int next = chains_[i].heads[Bucket(tokens, size, kOrders[i])];
    for (int link = 0; link < kLinksFollowed && next > 0; ++link, next = chains_[i].earlier[next]) {
      int matched = 0;
      while (matched < std::min(next, kLongestMatch) &&
             tokens[next - 1 - matched] == tokens[size - 1 - matched]) {
        ++matched;
      }
      if (matched > 0 && std::ranges::count(found, next, &Occurrence::next) == 0) {
        found.push_back({next, matched});
      }
    }
  }
  return found;
}

}  // namespace longleaf
