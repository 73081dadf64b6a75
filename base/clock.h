#pragma once

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace longleaf {

inline double SecondsSince(absl::Time start) { return absl::ToDoubleSeconds(absl::Now() - start); }

}  // namespace longleaf
