#include "coordinator/http/openai_request.h"

#include <algorithm>
#include <map>
#include <utility>

#include "coordinator/http/openai_writer.h"
#include "coordinator/limits.h"

namespace longleaf {
namespace {

constexpr int kDefaultCompletionTokens = 16;
constexpr int kMaxAnswers = 1024;              // Prompts times n.
constexpr size_t kMaxSharedBytes = 192 << 10;  // Beside several prompts.

v1::ToolCall ReadToolCall(Field& item) {
  v1::ToolCall call;
  Field function = Required(item["function"]);
  const Field arguments = function["arguments"];
  call.set_id(item["id"].Text());
  call.set_name(Required(function["name"]).Text());
  call.set_arguments_json(arguments.json().is_object() ? arguments.ObjectText() : arguments.Text());
  return call;
}

// Other keys are ignored, since clients send back whole messages that any server gave them.
v1::Message ReadMessage(Field& item) {
  v1::Message message;
  const std::string& role = Required(item["role"]).Text();
  message.set_role(role == "developer" ? "system" : role);
  const Field content = item["content"];
  message.set_content(ReadContent(role == "assistant" ? content : Required(content)));
  message.set_name(item["name"].Text());
  const Field reasoning = item["reasoning"];
  message.set_reasoning((reasoning ? reasoning : item["reasoning_content"]).Text());
  message.set_tool_call_id(item["tool_call_id"].Text());
  for (Field& call : item["tool_calls"].Items(kMaxTools)) {
    *message.add_tool_calls() = ReadToolCall(call);
  }
  if (const Field old = item["function_call"]) old.Refuse("is not supported; use tool_calls");
  for (const char* key : {"audio", "images"}) {
    if (const Field media = item[key]; !media.json().empty()) {
      media.Refuse("is not supported: this server reads only text");
    }
  }
  return message;
}

std::string ReadTool(Field& tool) {
  if (const Field type = tool["type"]; type && type.Text() != "function") {
    type.Refuse("must be \"function\"");
  }
  Field function = Required(tool["function"]);
  Required(function["name"]).Text();
  function["strict"].Bool();
  // The template prints a tool whole, and a cache hint must not change the prompt.
  if (!tool["cache_control"]) return tool.ObjectText();
  return Cat(R"({"type":"function","function":)", function.ObjectText(), "}");
}

// The Responses API has the name one level up.
Field FunctionName(Field& holder) {
  Field function = holder["function"];
  return Required((function ? function : holder)["name"]);
}

// Takes away the tools that a `tool_choice` of the type allowed_tools does not name.
void ReadAllowedTools(Field allowed, v1::Chat& chat) {
  const Field mode = Required(allowed["mode"]);
  if (mode.Text() == "required") {
    chat.set_tool_choice(v1::TOOL_CHOICE_REQUIRED);
  } else if (mode.Text() != "auto") {
    mode.Refuse(R"(must be "auto" or "required")");
  }
  std::vector<Field> named = Required(allowed["tools"]).Items(kMaxTools);
  std::map<std::string, bool> offered;  // By name.
  for (Field& tool : named) offered[FunctionName(tool).Text()] = false;

  for (std::string& tool : std::exchange(*chat.mutable_tools_json(), {})) {
    const Json parsed = ParseJson(tool).value_or(Json());
    absl::Status reported;  // When the tool was read.
    Field field(parsed, reported);
    if (const auto found = offered.find(FunctionName(field).Text()); found != offered.end()) {
      found->second = true;
      chat.add_tools_json(std::move(tool));
    }
  }
  for (Field& tool : named) {
    if (!offered[FunctionName(tool).Text()]) tool.Refuse("names no function in `tools`");
  }
}

// What completions and chats have beyond the other dialects.
Completion ReadOptions(Field& body, AnswerStyle& style) {
  Completion completion = ReadShared(body);
  v1::GenerateRequest& request = completion.requests.front();
  ReadStops(body["stop"], request);
  if (const Field n = body["n"]) style.choices = static_cast<int>(n.Integer(1, kMaxChoices));
  request.set_n(style.choices);
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const Field most = body[name]) {
      request.set_max_tokens(most.Int());
      completion.names.max_tokens = name;
    }
  }
  Field format = body["response_format"];
  ReadResponseFormat(format, format["json_schema"], "response_format", completion);
  if (const Field alternatives = body["prompt_logprobs"]) {
    if (completion.stream) alternatives.Refuse("cannot go with stream");
    style.prompt_logprobs = true;
    request.set_prompt_logprobs(true);
    request.set_prompt_alternatives(alternatives.Int());
    completion.names.prompt_logprobs = "prompt_logprobs";
  }

  style.stream = completion.stream;
  style.include_usage = body["stream_options"]["include_usage"].Bool();
  style.token_ids = body["return_token_ids"].Bool();
  style.tokens_as_ids = body["return_tokens_as_token_ids"].Bool();
  request.set_return_token_ids(style.token_ids);
  return completion;
}

// A text or a list of ids is one prompt; any other list holds several.
std::vector<Field> SplitPrompts(const Field& prompt) {
  const Json& json = prompt.json();
  if (!json.is_array() || json.empty() || json.front().is_number()) return {prompt};
  return prompt.Items(kMaxPrompts);
}

Completion MapCompletion(Field& body, std::string_view id) {
  AnswerStyle style;
  Completion completion = ReadOptions(body, style);
  v1::GenerateRequest shared = std::move(std::exchange(completion.requests, {}).front());
  // An explicit null asks for as many as fit.
  if (!shared.has_max_tokens() && !body.json().contains("max_tokens")) {
    shared.set_max_tokens(std::max(kDefaultCompletionTokens, shared.min_tokens()));
  }
  style.echo = body["echo"].Bool();
  shared.set_echo(style.echo);
  if (const Field logprobs = body["logprobs"]) {
    style.logprobs = true;
    shared.set_logprobs(logprobs.Int());
    if (style.echo) shared.set_prompt_logprobs(true);
  }

  const Field prompt = shared.has_context() ? body["prompt"] : Required(body["prompt"]);
  const std::vector<Field> prompts = SplitPrompts(prompt);
  if (std::ssize(prompts) * style.choices > kMaxAnswers) {
    prompt.Refuse(Cat("its number of prompts times n must be at most ", kMaxAnswers));
  }
  if (prompts.size() > 1 && shared.context().keep()) prompt.Refuse("must be single with `keep`");
  // Each prompt gets a copy of the rest.
  if (prompts.size() > 1 && shared.SpaceUsedLong() > kMaxSharedBytes) {
    prompt.Refuse("must be single when the other fields are this large");
    return completion;
  }
  for (const Field& one : prompts) ReadPrompt(one, completion.requests.emplace_back(shared));
  completion.writer = std::make_unique<CompletionWriter>(style, prompts.size(), id);
  IgnoreOpenAiHints(body);
  return completion;
}

Completion MapChatCompletion(Field& body, std::string_view id) {
  AnswerStyle style{.chat = true};
  Completion completion = ReadOptions(body, style);
  completion.names.prompt = "messages";
  completion.names.logprobs = "top_logprobs";
  v1::GenerateRequest& request = completion.requests.front();
  *request.mutable_chat() = ReadChat(body);
  style.logprobs = body["logprobs"].Bool();
  const Field alternatives = body["top_logprobs"];
  if (style.logprobs) {
    request.set_logprobs(alternatives.Int());
  } else if (alternatives.Int() != 0) {
    alternatives.Refuse("needs \"logprobs\": true");
  }
  completion.writer = std::make_unique<CompletionWriter>(style, 1, id);
  IgnoreOpenAiHints(body);
  return completion;
}

}  // namespace

absl::StatusOr<Completion> ParseCompletion(std::string_view body, std::string_view id) {
  return MapBody(body, [id](Field& fields) { return MapCompletion(fields, id); });
}

absl::StatusOr<Completion> ParseChatCompletion(std::string_view body, std::string_view id) {
  return MapBody(body, [id](Field& fields) { return MapChatCompletion(fields, id); });
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenize(std::string_view body, std::string_view served) {
  return MapBody(body, [served](Field& fields) {
    v1::TokenizeRequest request;
    CheckModel(fields, served);
    const Field prompt = fields["prompt"];
    if (!fields["messages"]) {
      request.set_text(Required(prompt).Text());
    } else if (prompt) {
      prompt.Refuse("cannot go with messages");
    } else {
      *request.mutable_chat() = ReadChat(fields);
    }
    if (const Field add = fields["add_special_tokens"]) request.set_add_special_tokens(add.Bool());
    request.set_return_pieces(fields["return_token_strs"].Bool());
    IgnoreOpenAiHints(fields);
    return request;
  });
}

absl::StatusOr<v1::DetokenizeRequest> ParseDetokenize(std::string_view body,
                                                      std::string_view served) {
  return MapBody(body, [served](Field& fields) {
    v1::DetokenizeRequest request;
    CheckModel(fields, served);
    ReadIds(Required(fields["tokens"]), *request.mutable_ids());
    request.set_skip_special_tokens(fields["skip_special_tokens"].Bool());
    IgnoreOpenAiHints(fields);
    return request;
  });
}

v1::Chat ReadChat(Field& body) {
  v1::Chat chat;
  for (Field& item : Required(body["messages"]).Items(kMaxMessages)) {
    *chat.add_messages() = ReadMessage(item);
  }
  for (Field& tool : body["tools"].Items(kMaxTools)) chat.add_tools_json(ReadTool(tool));
  ReadChatOptions(body, chat);
  chat.set_reasoning_effort(body["reasoning_effort"].Text());
  if (const Field add = body["add_generation_prompt"]) chat.set_add_generation_prompt(add.Bool());
  chat.set_continue_final_message(body["continue_final_message"].Bool());
  return chat;
}

void ReadChatOptions(Field& body, v1::Chat& chat) {
  Field choice = body["tool_choice"];
  if (choice.json().is_object() && choice["type"].Text() == "allowed_tools") {
    const Field nested = choice["allowed_tools"];  // Not in the Responses API.
    ReadAllowedTools(nested ? nested : choice, chat);
  } else if (choice.json().is_object()) {
    if (const Field type = choice["type"];
        type && type.Text() != "function" && type.Text() != "custom") {
      type.Refuse(R"(must be "function" or "allowed_tools")");
    }
    chat.set_required_tool(FunctionName(choice).Text());
    chat.set_tool_choice(v1::TOOL_CHOICE_REQUIRED);
  } else if (choice.json() == "none") {
    chat.set_tool_choice(v1::TOOL_CHOICE_NONE);
  } else if (choice.json() == "required") {
    chat.set_tool_choice(v1::TOOL_CHOICE_REQUIRED);
  } else if (choice && choice.json() != "auto") {
    choice.Refuse(R"(must be "auto", "none", "required" or an object that names a function)");
  }
  if (const Field many = body["parallel_tool_calls"]) chat.set_parallel_tool_calls(many.Bool());
  chat.set_template_kwargs_json(body["chat_template_kwargs"].ObjectText());
}

void ReadResponseFormat(Field& format, Field described, std::string_view name,
                        Completion& completion) {
  if (!format) return;
  const Field type = Required(format["type"]);
  if (type.Text() == "json_schema") {
    const Field schema = Required(Required(std::move(described))["schema"]);
    ConstraintOf(format, name, completion).set_json_schema(schema.ObjectText());
    return;
  }
  if (type.Text() == "json_object") {
    ConstraintOf(format, name, completion).set_json_schema(kAnyObjectSchema);
  } else if (type.Text() != "text") {
    type.Refuse(R"(must be "text", "json_object" or "json_schema")");
  }
  // Other servers take a schema with these types, and it must not be passed over.
  if (const Field schema = format["json_schema"]) schema.Refuse(R"(needs the type "json_schema")");
  format.RefuseUnread();
}

void IgnoreOpenAiHints(Field& body) {
  body.Ignore({"cache_prompt", "extra_headers", "id", "keep_alive", "metadata", "prediction",
               "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id",
               "safety_identifier", "service_tier", "session_id", "store", "timeout", "user",
               "verbosity"});
  static const Json kNeutral = Json::parse(R"({
    "bad_words": [], "best_of": 1, "early_stopping": false, "echo": false, "function_call": "none",
    "functions": [], "include_reasoning": true, "include_stop_str_in_output": false,
    "length_penalty": 1, "modalities": ["text"], "response_format": {"type": "text"},
    "spaces_between_special_tokens": true, "suffix": "", "typical_p": 1, "use_beam_search": false
  })");
  body.AllowOnly(kNeutral);
}

}  // namespace longleaf
