#pragma once

#include <cstdint>
#include <string_view>

#include "base/json.h"

namespace longleaf {

// Bounds the memory that one request's JSON takes, by counting its elements as they are parsed. A
// number or a literal counts 1, and a string, a key, an array or an object 4.
class JsonAllowance {
 public:
  // Enough for a request that is all token ids of four digits, and for much more in a short one.
  explicit JsonAllowance(size_t request_bytes)
      : left_(static_cast<int64_t>(request_bytes / 5) + (1 << 21)) {}

  // As ParseJson, but refuses text that takes the request past its allowance.
  absl::StatusOr<Json> Parse(std::string_view text);
  bool spent() const { return left_ < 0; }

 private:
  int64_t left_;
};

// Frees a parsed tree where it lies. Its destructor would first move every element onto a growing
// stack, which triples the memory of a long list.
inline void ClearInPlace(Json& json) {
  if (!json.is_structured()) return;
  for (Json& child : json) ClearInPlace(child);
  json.clear();
}

}  // namespace longleaf
