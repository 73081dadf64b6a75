// Text as people save it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace longleaf::cli {

// Reads UTF-8, or UTF-16 with a byte-order mark, and returns UTF-8 with "\n" ending each line.
// "-" is standard input. Errors name the path, and the line of a byte that is not text.
absl::StatusOr<std::string> ReadUserText(const std::filesystem::path& path, size_t max_bytes);

bool IsUtf8(std::string_view text);

}  // namespace longleaf::cli
