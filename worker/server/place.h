#pragma once

#include <optional>
#include <string_view>

#include "absl/status/status.h"

namespace longleaf {

// Whether --tp, --rank and --leader name a place in a group. It needs no model, so it can come
// before a download, and before a thread is started for each rank.
absl::Status CheckPlace(int ranks, std::optional<int> rank, std::string_view leader);

}  // namespace longleaf
