// Lets test_chat_template.py compare our rendering with transformers'. Each line of input is a
// request, {source, variables} or {folder, messages, ...}; each line of output is {text} or
// {error}.
#include <iostream>

#include "base/status.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/reply_parser.h"

namespace longleaf {
namespace {

Json ToJson(const std::vector<ToolCall>& calls) {
  Json json = Json::array();
  for (const ToolCall& call : calls) {
    json.push_back({{"name", call.name}, {"arguments", call.arguments}});
  }
  return json;
}

absl::StatusOr<Json> Answer(std::string_view line) {
  ASSIGN_OR_RETURN(Json request, ParseJson(line));
  if (request.contains("source")) {
    ASSIGN_OR_RETURN(const auto parsed,
                     jinja::Template::Parse(request["source"].get<std::string>()));
    ASSIGN_OR_RETURN(const std::string text, parsed.Render(request["variables"]));
    return Json{{"text", text}};
  }
  ASSIGN_OR_RETURN(const auto loaded, ChatTemplate::Load(request["folder"].get<std::string>(),
                                                         {request.value("file", "")}));
  Chat chat{request.value("messages", Json()), request.value("tools", Json()),
            request.value("kwargs", Json()), request.value("add_generation_prompt", true),
            request.value("continue_final_message", false)};
  chat.must_show_all = request.value("must_show_all", false);
  chat.reasoning_effort = request.value("reasoning_effort", "");
  ASSIGN_OR_RETURN(const std::string text, loaded.Render(chat));

  // Also reads the request's `reply`, a text or a list of pieces, as the answer to this prompt.
  const ReplyFormat format = loaded.FormatOfReply(text, DescribeTools(chat.tools));
  ReplyParser parser(format);
  Reply reply;
  for (const Json& piece : request["reply"]) reply.Append(parser.Feed(piece.get<std::string>()));
  reply.Append(parser.Finish());
  return Json{{"text", text},
              {"tool_format", loaded.tool_format() ? loaded.tool_format()->name : ""},
              {"content", reply.content},
              {"reasoning", reply.reasoning},
              {"calls", ToJson(reply.tool_calls)},
              {"pieces", ToJson(reply.call_pieces)}};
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
