// The part of Jinja that chat templates use, rendered as transformers' sandbox renders it.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "coordinator/text/jinja/limits.h"

namespace longleaf::jinja {

struct Statement;

// Immutable and cheap to copy; any thread may call it. Errors are INVALID_ARGUMENT and name the
// line and the construct. As in Jinja, an unknown filter fails only in a branch that runs.
class Template {
 public:
  static absl::StatusOr<Template> Parse(std::string_view source);

  // `variables` is an object. Its strings are data, and are never evaluated.
  absl::StatusOr<std::string> Render(const Json& variables, size_t max_steps = kMaxSteps) const;

 private:
  Template() = default;

  std::shared_ptr<const std::vector<Statement>> program_;
};

}  // namespace longleaf::jinja
