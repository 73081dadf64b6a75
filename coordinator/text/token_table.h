#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace longleaf {

// A string for each id, packed into one allocation. Views stay valid when the table moves, but not
// when it grows.
class TokenTable {
 public:
  void Append(std::string_view token) {
    bytes_.insert(bytes_.end(), token.begin(), token.end());
    offsets_.push_back(bytes_.size());
  }

  // Empty for an id outside the table.
  std::string_view operator[](int32_t id) const {
    if (id < 0 || id >= size()) return {};
    return {bytes_.data() + offsets_[id], offsets_[id + 1] - offsets_[id]};
  }

  int32_t size() const { return static_cast<int32_t>(offsets_.size()) - 1; }

 private:
  std::vector<char> bytes_;
  std::vector<size_t> offsets_ = {0};
};

}  // namespace longleaf
