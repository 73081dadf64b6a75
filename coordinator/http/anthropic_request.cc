#include <limits>
#include <utility>

#include "coordinator/http/anthropic.h"
#include "coordinator/http/conversation.h"
#include "coordinator/http/shared_fields.h"
#include "coordinator/limits.h"

namespace longleaf {
namespace {

// Claude Code opens its system prompt with such a block. It is not meant for the model, and since
// it changes with every request, no prefix would ever be found in the cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

std::string ReadDocument(Field& block) {
  Field source = Required(block["source"]);
  if (const Field type = source["type"]; type.Text() != "text") {
    type.Refuse("must be \"text\": this server reads no PDFs or files");
  }
  if (block["citations"]["enabled"].Bool()) block["citations"].Refuse("are not supported");
  std::string text;
  for (const char* key : {"title", "context"}) {
    if (const Field line = block[key]) text += line.Text() + "\n";
  }
  return std::move(text += Required(source["data"]).Text());
}

std::string ReadResult(const Field& content) {
  if (!content.json().is_array()) return content.Text();
  std::string text;
  for (Field& block : content.Items(kMaxParts)) {
    const Field type = Required(block["type"]);
    RefuseMedia(type);
    const bool document = type.Text() == "document";
    if (!document && type.Text() != "text") type.Refuse("must be text or document");
    AppendLine(text, document ? ReadDocument(block) : Required(block["text"]).Text());
  }
  return text;
}

// Other keys are ignored, since clients send back whole blocks that any server gave them.
void ReadBlock(Field& block, const std::string& role, v1::Chat& chat) {
  const Field type_field = Required(block["type"]);
  const std::string& type = type_field.Text();
  if (type == "text") {
    const std::string& text = Required(block["text"]).Text();
    if (role != "system" || !text.starts_with(kBillingHeader)) AddText(chat, role, text);
  } else if (type == "document") {
    AddText(chat, role, ReadDocument(block));
  } else if (type == "thinking") {
    AddReasoning(chat, Required(block["thinking"]).Text());
  } else if (type == "tool_use") {
    AddCall(chat, Required(block["id"]).Text(), Required(block["name"]).Text(),
            Required(block["input"]).ObjectText());
  } else if (type == "tool_result") {
    AddResult(chat, Required(block["tool_use_id"]).Text(),
              (block["is_error"].Bool() ? "Error: " : "") + ReadResult(block["content"]));
  } else if (type != "redacted_thinking") {
    RefuseMedia(type_field);
    type_field.Refuse("must be text, document, thinking, tool_use or tool_result");
  }
}

void ReadBlocks(const Field& content, const std::string& role, v1::Chat& chat) {
  if (!content.json().is_array()) return AddText(chat, role, content.Text());
  for (Field& block : content.Items(kMaxParts)) ReadBlock(block, role, chat);
}

void ReadTools(Field& body, v1::Chat& chat) {
  for (Field& tool : body["tools"].Items(kMaxTools)) {
    if (const Field type = tool["type"]; type && type.Text() != "custom") {
      type.Refuse("must be \"custom\": this server has no tools of its own");
    }
    std::string description = tool["description"].Text();
    for (const Field& example : tool["input_examples"].Items(kMaxParts)) {
      AppendLine(description, "Example: " + example.ObjectText());
    }
    AddTool(chat, Required(tool["name"]).Text(), description,
            Required(tool["input_schema"]).ObjectText(), tool["strict"].Bool());
  }
  Field choice = body["tool_choice"];
  if (!choice) return;
  const Field type = Required(choice["type"]);
  if (type.Text() == "tool") chat.set_required_tool(Required(choice["name"]).Text());
  if (type.Text() == "tool" || type.Text() == "any") {
    chat.set_tool_choice(v1::TOOL_CHOICE_REQUIRED);
  } else if (type.Text() == "none") {
    chat.set_tool_choice(v1::TOOL_CHOICE_NONE);
  } else if (type.Text() != "auto") {
    type.Refuse(R"(must be "auto", "any", "tool" or "none")");
  }
  if (choice["disable_parallel_tool_use"].Bool()) chat.set_parallel_tool_calls(false);
}

// Thinking is off unless it is asked for, and programs then take the first block to be text.
void ReadThinking(Field& thinking, const Field& effort, v1::GenerateRequest& request) {
  const Field type = thinking ? Required(thinking["type"]) : thinking;
  const bool thinks = type.Text() == "enabled" || type.Text() == "adaptive";
  if (type && !thinks && type.Text() != "disabled") {
    type.Refuse(R"(must be "enabled", "adaptive" or "disabled")");
  }
  const std::string& level = effort.Text();
  request.mutable_chat()->set_reasoning_effort(!thinks ? "none" : effort ? level : "medium");
  if (!thinks || thinking["display"].Text() == "omitted") request.set_hide_reasoning(true);
}

// Clients ask by default for an edit that keeps everything.
void CheckContextManagement(Field management) {
  for (Field& edit : management["edits"].Items(kMaxParts)) {
    if (!edit["type"].Text().starts_with("clear_thinking") || edit["keep"].json() != "all") {
      edit.Refuse("is not supported: this server never edits a conversation");
    }
  }
}

Completion MapMessages(Field& body) {
  Completion completion = ReadShared(body);
  completion.names.prompt = "messages";
  completion.names.stop = "stop_sequences";
  completion.names.reasoning_effort = "output_config.effort";
  v1::GenerateRequest& request = completion.requests.front();
  if (const Field most = body["max_tokens"]) request.set_max_tokens(most.Int());
  ReadStops(body["stop_sequences"], request);

  v1::Chat& chat = *request.mutable_chat();
  if (const Field system = body["system"];
      system && !(system.json().is_string() && system.Text().empty())) {
    ReadBlocks(system, "system", chat);
  }
  for (Field& message : Required(body["messages"]).Items(kMaxMessages)) {
    const Field role = Required(message["role"]);
    if (role.Text() != "user" && role.Text() != "assistant" && role.Text() != "system") {
      role.Refuse(R"(must be "user", "assistant" or "system")");
      break;
    }
    ReadBlocks(Required(message["content"]), role.Text(), chat);
  }
  // The model goes on from an assistant's last words.
  chat.set_continue_final_message(!chat.messages().empty() &&
                                  chat.messages().rbegin()->role() == "assistant");
  chat.set_template_kwargs_json(body["chat_template_kwargs"].ObjectText());
  ReadTools(body, chat);

  Field config = body["output_config"];
  Field thinking = body["thinking"];
  ReadThinking(thinking, config["effort"], request);
  const auto read_format = [&](Field format, std::string_view name) {
    if (!format) return;
    const Field type = Required(format["type"]);
    if (type.Text() != "json_schema") type.Refuse("must be \"json_schema\"");
    ConstraintOf(format, name, completion).set_json_schema(Required(format["schema"]).ObjectText());
  };
  read_format(config["format"], "output_config.format");
  read_format(body["output_format"], "output_format");  // Its name while it was in beta.
  config.RefuseUnread();
  CheckContextManagement(body["context_management"]);
  body.Ignore({"speed"});
  return completion;
}

}  // namespace

absl::StatusOr<Completion> ParseMessages(std::string_view body, std::string_view id) {
  ASSIGN_OR_RETURN(Completion completion, MapBody(body, MapMessages));
  const v1::GenerateRequest& request = completion.requests.front();
  completion.writer = MakeMessageWriter(
      id, request.has_max_tokens() ? request.max_tokens() : std::numeric_limits<int>::max());
  return completion;
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenCount(std::string_view body,
                                                    std::string_view served) {
  return MapBody(body, [served](Field& fields) {
    CheckModel(fields, served);
    if (const Field context = fields["context"]) context.Refuse("cannot be counted; leave it out");
    v1::TokenizeRequest request;
    request.mutable_chat()->Swap(MapMessages(fields).requests.front().mutable_chat());
    return request;
  });
}

}  // namespace longleaf
