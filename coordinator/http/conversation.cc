#include "coordinator/http/conversation.h"

#include <utility>

#include "base/status.h"
#include "coordinator/http/dialect.h"

namespace longleaf {
namespace {

v1::Message& TurnOf(v1::Chat& chat, std::string_view role) {
  auto& messages = *chat.mutable_messages();
  if (messages.empty() || messages.rbegin()->role() != role) {
    messages.Add()->set_role(std::string(role));
  }
  return *messages.rbegin();
}

}  // namespace

void AppendLine(std::string& whole, std::string_view text) {
  if (!whole.empty() && !text.empty()) whole += '\n';
  whole += text;
}

void AddText(v1::Chat& chat, std::string_view role, std::string_view text) {
  const bool begun = !chat.messages().empty() && chat.messages().rbegin()->role() != "system";
  AppendLine(*TurnOf(chat, role == "system" && begun ? "user" : role).mutable_content(), text);
}

void AddReasoning(v1::Chat& chat, std::string_view text) {
  AppendLine(*TurnOf(chat, "assistant").mutable_reasoning(), text);
}

void AddCall(v1::Chat& chat, std::string id, std::string name, std::string arguments) {
  v1::ToolCall& call = *TurnOf(chat, "assistant").add_tool_calls();
  call.set_id(std::move(id));
  call.set_name(std::move(name));
  call.set_arguments_json(std::move(arguments));
}

void AddResult(v1::Chat& chat, std::string call_id, std::string text) {
  v1::Message& message = *chat.add_messages();
  message.set_role("tool");
  message.set_tool_call_id(std::move(call_id));
  message.set_content(std::move(text));
}

void AddTool(v1::Chat& chat, const std::string& name, const std::string& description,
             std::string_view parameters, bool strict) {
  std::string function = Dump({{"name", name}});
  if (!description.empty()) AddMember(function, "description", Dump(description));
  if (!parameters.empty()) AddMember(function, "parameters", parameters);
  if (strict) AddMember(function, "strict", "true");
  chat.add_tools_json(Cat(R"({"type":"function","function":)", function, "}"));
}

}  // namespace longleaf
