// The safetensors file format.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace longleaf {

struct StoredTensor {
  std::string type;  // Such as "BF16".
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;  // Within the file, but not yet checked against the shape.
};

absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(
    std::span<const std::byte> file);

}  // namespace longleaf
