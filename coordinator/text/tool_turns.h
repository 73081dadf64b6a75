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

// For a format whose `text_comes_last`: makes the text beside calls a message of its own.
void PutTextBeforeCalls(Json& messages);

// gpt-oss's template shows one system message and one call of a turn, and gives each result the
// name of the last call. It refuses text beside both reasoning and a call, and a tool with no
// description. This rewrites a chat so that all of it is shown.
void FitToHarmony(Json& messages, Json& tools);

}  // namespace longleaf
