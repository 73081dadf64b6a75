#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace longleaf {

// Reads a text file or pipe whole and drops a leading byte-order mark. Errors name the path;
// a missing file is NOT_FOUND.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path,
                                         size_t max_bytes = size_t{256} << 20);

}  // namespace longleaf
