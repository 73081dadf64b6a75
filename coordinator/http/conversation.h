// The Responses and Messages APIs give a conversation as a flat run of texts, reasoning, calls and
// results. These gather them into the turns that chat templates expect.
#pragma once

#include <string>
#include <string_view>

#include "proto/longleaf.pb.h"

namespace longleaf {

// With a line end between the two, unless one is empty.
void AppendLine(std::string& whole, std::string_view text);

// Joins the last message if that has the same role. Many templates refuse a system message that is
// not the first, and moving it there would spoil the cached prefix, so it counts as the user's.
void AddText(v1::Chat& chat, std::string_view role, std::string_view text);
void AddReasoning(v1::Chat& chat, std::string_view text);
void AddCall(v1::Chat& chat, std::string id, std::string name, std::string arguments);
void AddResult(v1::Chat& chat, std::string call_id, std::string text);

// Offers a function in the chat completions' form, which templates expect. `parameters` is JSON
// text, and it and `description` may be empty.
void AddTool(v1::Chat& chat, const std::string& name, const std::string& description,
             std::string_view parameters, bool strict);

}  // namespace longleaf
