#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace longleaf {

// Every text file is read through this. The file is UTF-8, or UTF-16 with a byte-order mark; the
// result is UTF-8 with no mark, and "\n" ends each line. "-" is standard input. Errors name the
// path, and the line of a byte that is not text; a missing file is NOT_FOUND.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path,
                                         size_t max_bytes = size_t{256} << 20);

}  // namespace longleaf
