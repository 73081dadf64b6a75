// Puts a chat's earlier calls in a form that the model's template takes.
#pragma once

#include "absl/status/status.h"
#include "base/json.h"
#include "coordinator/text/tool_format.h"

namespace longleaf {

// Replaces each id of a call that is not kShortIdSize letters and digits by one that is. Equal ids
// stay equal.
void ShortenCallIds(Json& message);

// For a template that never looks at `tool_calls`: moves them to the end of the message's content,
// as the model wrote them. Does nothing unless their arguments are written as JSON.
absl::Status WriteCallsInContent(const ToolFormat& format, Json& message);

}  // namespace longleaf
