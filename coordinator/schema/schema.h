#pragma once

#include "absl/status/statusor.h"
#include "base/json.h"

namespace longleaf {

// What to do about a schema's keyword that cannot be enforced.
enum class Unenforced { kRefuse, kDrop };

// Rewrites a JSON Schema in the forms that xgrammar enforces in full; it would ignore others in
// silence. Whatever fits the result fits the original, which may allow more.
absl::StatusOr<Json> EnforceableSchema(const Json& schema, Unenforced unenforced);

}  // namespace longleaf
