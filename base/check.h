// Invariants. Bad input returns absl::Status; only a broken invariant stops the process.
#pragma once

#define LONGLEAF_CHECK(condition) \
  ((condition) ? void() : ::longleaf::CheckFailed(#condition, __FILE__, __LINE__))

namespace longleaf {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace longleaf
