// Parsing JSON that users bring: bounded nesting, and errors instead of exceptions.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/status/statusor.h"

namespace longleaf {

// Keeps the order of keys, which chat templates print.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 64;

absl::StatusOr<Json> ParseJson(std::string_view text);

// The file must hold an object. Errors name the path.
absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path);

}  // namespace longleaf
