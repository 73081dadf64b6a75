// Lets test_chat_template.py compare our rendering with transformers'. Each line of input is a
// request, {source, variables} or {folder, messages, ...}; each line of output is {text} or
// {error}.
#include <iostream>

#include "base/status.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/jinja/template.h"

namespace longleaf {
namespace {

absl::StatusOr<Json> Answer(std::string_view line) {
  ASSIGN_OR_RETURN(Json request, ParseJson(line));
  if (request.contains("source")) {
    ASSIGN_OR_RETURN(const auto parsed,
                     jinja::Template::Parse(request["source"].get<std::string>()));
    ASSIGN_OR_RETURN(const std::string text, parsed.Render(request["variables"]));
    return Json{{"text", text}};
  }
  ASSIGN_OR_RETURN(const auto loaded, ChatTemplate::Load(request["folder"].get<std::string>()));
  const Chat chat{request.value("messages", Json()), request.value("tools", Json()),
                  request.value("kwargs", Json()), request.value("add_generation_prompt", true),
                  request.value("continue_final_message", false)};
  ASSIGN_OR_RETURN(const std::string text, loaded.Render(chat));

  // Also reads the request's `reply` as the model's answer to this prompt.
  ReplyParser parser(loaded.FormatOfReply(text, !chat.tools.is_null()));
  Reply reply = parser.Feed(request.value("reply", ""));
  reply.Append(parser.Finish());
  Json calls = Json::array();
  for (const ToolCall& call : reply.tool_calls) {
    calls.push_back({{"name", call.name}, {"arguments", call.arguments}});
  }
  return Json{
      {"text", text}, {"content", reply.content}, {"reasoning", reply.reasoning}, {"calls", calls}};
}

}  // namespace
}  // namespace longleaf

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<longleaf::Json> answer = longleaf::Answer(line);
    std::cout << (answer.ok() ? *answer : longleaf::Json{{"error", answer.status().ToString()}})
              << '\n'
              << std::flush;
  }
}
