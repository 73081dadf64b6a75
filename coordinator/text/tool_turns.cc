#include "coordinator/text/tool_turns.h"

#include <xxhash.h>

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/optional_json.h"

namespace longleaf {
namespace {

std::string TextOf(const Json& json) { return json.is_string() ? json.get<std::string>() : ""; }

void Shorten(Json& id) {
  const std::string given = TextOf(id);
  if (given.size() == kShortIdSize && std::ranges::all_of(given, absl::ascii_isalnum)) return;
  id = absl::StrFormat("%016x", XXH64(given.data(), given.size(), 0)).substr(0, kShortIdSize);
}

// With the spaces that templates print, and so that models write.
absl::StatusOr<std::string> PrintArguments(const Json& arguments) {
  static const jinja::Template kPrinter = *jinja::Template::Parse("{{ arguments | tojson }}");
  if (arguments.is_string()) return TextOf(arguments);
  return kPrinter.Render({{"arguments", arguments}});
}

}  // namespace

void ShortenCallIds(Json& message) {
  if (Member(message, "role") == "tool") Shorten(message["tool_call_id"]);
  if (!Member(message, "tool_calls").is_array()) return;
  for (Json& call : message["tool_calls"]) {
    if (call.is_object()) Shorten(call["id"]);
  }
}

absl::Status WriteCallsInContent(const ToolFormat& format, Json& message) {
  const Json& calls = Member(message, "tool_calls");
  if (calls.empty() || format.arguments != ArgumentSyntax::kJson) return absl::OkStatus();
  const std::string start = Cat(format.marker, format.open);
  const std::string between = format.next_call == NextCall::kNewBlock
                                  ? Cat(format.close, format.separator, start)
                                  : std::string(format.separator);
  std::string content = TextOf(Member(message, "content"));
  std::string lead = Cat(content.empty() ? "" : "\n", start);
  for (const Json& call : calls) {
    const Json& function = Member(call, "function");
    ASSIGN_OR_RETURN(const std::string arguments, PrintArguments(Member(function, "arguments")));
    content +=
        Cat(lead, format.CallHead(TextOf(Member(function, "name"))), arguments, format.call_close);
    lead = between;
  }
  message.erase("tool_calls");
  message["content"] = content.append(format.close);
  return absl::OkStatus();
}

}  // namespace longleaf
