#include "coordinator/http/openai_request.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/json_allowance.h"
#include "coordinator/call.h"
#include "coordinator/http/fields.h"
#include "coordinator/limits.h"

namespace longleaf {
namespace {

constexpr int kDefaultCompletionTokens = 16;
constexpr size_t kMaxFields = 256;
constexpr size_t kMaxParts = 4096;
constexpr int kMaxAnswers = 1024;  // Prompts times n.

// These cannot change the answer.
constexpr std::string_view kIgnored[] = {
    "cache_prompt", "extra_headers",    "id",         "keep_alive",        "metadata",
    "prediction",   "prompt_cache_key", "request_id", "safety_identifier", "prompt_cache_retention",
    "service_tier", "session_id",       "store",      "timeout",           "user"};

// Features that we lack, with the value that turns each off.
const Json& NeutralValues() {
  static const Json values = Json::parse(R"({
    "bad_words": [], "best_of": 1, "early_stopping": false, "echo": false, "function_call": "none",
    "functions": [], "include_reasoning": true, "include_stop_str_in_output": false,
    "length_penalty": 1, "modalities": ["text"], "response_format": {"type": "text"},
    "spaces_between_special_tokens": true, "suffix": "", "typical_p": 1, "use_beam_search": false
  })");
  return values;
}

// A field that we do not know might change the answer elsewhere, or be a slip of the pen.
void RefuseTheRest(const Field& body) {
  for (const auto& [key, field] : body.Unread(kMaxFields)) {
    if (std::ranges::count(kIgnored, key) > 0) continue;
    const auto neutral = NeutralValues().find(key);
    if (neutral == NeutralValues().end()) {
      field.Refuse("is not supported here; leave it out");
    } else if (*neutral != field.json()) {
      field.Refuse(Cat("is not supported; leave it out or send ", neutral->dump()));
    }
  }
}

// Parses the body, lets `map` read it, and refuses what `map` left unread.
template <class Result, class Map>
absl::StatusOr<Result> MapBody(std::string_view text, Map map) {
  ASSIGN_OR_RETURN(const Json json, JsonAllowance(text.size()).Parse(text));
  if (!json.is_object()) return InvalidArgument("the body must be a JSON object");
  absl::Status error;
  Field body(json, error);
  Result result = map(body);
  RefuseTheRest(body);
  RETURN_IF_ERROR(error);
  return result;
}

Field Required(Field field) {
  if (!field) field.Refuse("is required");
  return field;
}

void CopyIds(const Field& field, google::protobuf::RepeatedField<int32_t>& to) {
  const std::vector<int32_t> ids = field.Ids();
  to.Add(ids.begin(), ids.end());
}

// ---- Chats ----

std::string ReadContent(const Field& content) {
  if (!content.json().is_array()) return content.Text();
  std::string text;
  const char* separator = "";
  for (Field& part : content.Items(kMaxParts)) {
    if (const Field type = part["type"]; type.Text() != "text") {
      type.Refuse("must be \"text\": this server reads no images, audio or files");
    }
    text.append(std::exchange(separator, "\n")).append(Required(part["text"]).Text());
  }
  return text;
}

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
  return message;
}

void ReadTools(Field& body, v1::Chat& chat) {
  for (Field& tool : body["tools"].Items(kMaxTools)) {
    if (const Field type = tool["type"]; type && type.Text() != "function") {
      type.Refuse("must be \"function\"");
    }
    Field function = Required(tool["function"]);
    Required(function["name"]).Text();
    if (const Field strict = function["strict"]; strict.Bool()) {
      strict.Refuse("is not supported, since nothing holds arguments to a schema; send false");
    }
    chat.add_tools_json(tool.ObjectText());
  }
  Field choice = body["tool_choice"];
  if (choice.json().is_object()) {
    chat.set_required_tool(Required(choice["function"]["name"]).Text());
    chat.set_tool_choice(v1::TOOL_CHOICE_REQUIRED);
  } else if (choice.json() == "none") {
    chat.set_tool_choice(v1::TOOL_CHOICE_NONE);
  } else if (choice.json() == "required") {
    chat.set_tool_choice(v1::TOOL_CHOICE_REQUIRED);
  } else if (choice && choice.json() != "auto") {
    choice.Refuse(R"(must be "auto", "none", "required" or {"function": {"name": ...}})");
  }
}

v1::Chat ReadChat(Field& body) {
  v1::Chat chat;
  for (Field& item : Required(body["messages"]).Items(kMaxMessages)) {
    *chat.add_messages() = ReadMessage(item);
  }
  ReadTools(body, chat);
  chat.set_template_kwargs_json(body["chat_template_kwargs"].ObjectText());
  if (const Field add = body["add_generation_prompt"]) chat.set_add_generation_prompt(add.Bool());
  chat.set_continue_final_message(body["continue_final_message"].Bool());
  return chat;
}

// ---- What completions and chats share ----

uint64_t ReadSeed(const Field& seed) {
  // Negative seeds wrap, as two's complement.
  if (seed.json().is_number_integer()) return seed.json().get<uint64_t>();
  constexpr int64_t kExactInDouble = int64_t{1} << 53;
  return static_cast<uint64_t>(seed.Integer(-kExactInDouble, kExactInDouble));
}

v1::Sampling ReadSampling(Field& body) {
  v1::Sampling sampling;
  if (const Field value = body["temperature"]) sampling.set_temperature(value.Float());
  if (const Field value = body["top_k"]) sampling.set_top_k(value.Int());
  if (const Field value = body["top_p"]) sampling.set_top_p(value.Float());
  if (const Field value = body["min_p"]) sampling.set_min_p(value.Float());
  if (const Field value = body["repetition_penalty"])
    sampling.set_repetition_penalty(value.Float());
  if (const Field value = body["presence_penalty"]) sampling.set_presence_penalty(value.Float());
  if (const Field value = body["frequency_penalty"]) sampling.set_frequency_penalty(value.Float());
  if (const Field value = body["seed"]) sampling.set_seed(ReadSeed(value));
  const Field biases = body["logit_bias"];
  for (const auto& [key, bias] : biases.Unread(kMaxLogitBiases)) {
    int32_t id = 0;
    if (!absl::SimpleAtoi(key, &id)) biases.Refuse("must have token ids as its keys");
    (*sampling.mutable_logit_bias())[id] = bias.Float();
  }
  return sampling;
}

v1::ContextUse ReadContext(Field& context) {
  v1::ContextUse use;
  if (!context.json().is_object()) {
    use.set_name(context.Text());
    return use;
  }
  use.set_name(Required(context["name"]).Text());
  use.set_keep(context["keep"].Bool());
  if (const Field length = context["expected_length"]) use.set_expected_length(length.Int());
  for (const auto& [key, field] : context.Unread(kMaxFields)) {
    field.Refuse("is unknown; a context has name, keep and expected_length");
  }
  return use;
}

void ReadStops(Field& body, v1::GenerateRequest& request) {
  const Field stop = body["stop"];
  if (stop.json().is_array()) {
    for (const Field& item : stop.Items(kMaxStops)) request.add_stop(item.Text());
  } else if (stop) {
    request.add_stop(stop.Text());
  }
  CopyIds(body["stop_token_ids"], *request.mutable_stop_token_ids());
  request.set_ignore_eos(body["ignore_eos"].Bool());
  request.set_min_tokens(body["min_tokens"].Int());
}

v1::GenerateRequest ReadShared(Field& body, AnswerStyle& style) {
  v1::GenerateRequest request;
  request.set_model(body["model"].Text());
  *request.mutable_sampling() = ReadSampling(body);
  ReadStops(body, request);
  if (const Field n = body["n"]) style.choices = static_cast<int>(n.Integer(1, kMaxChoices));
  request.set_n(style.choices);
  if (const Field most = body["max_tokens"]) request.set_max_tokens(most.Int());
  if (const Field most = body["max_completion_tokens"]) {
    request.set_max_tokens(most.Int());
    style.says_max_completion_tokens = true;
  }
  if (const Field add = body["add_special_tokens"]) request.set_add_special_tokens(add.Bool());
  if (const Field skip = body["skip_special_tokens"]) request.set_keep_special_tokens(!skip.Bool());
  if (Field context = body["context"]) *request.mutable_context() = ReadContext(context);
  request.set_cache_salt(body["cache_salt"].Text());
  request.set_priority(body["priority"].Int());

  style.stream = body["stream"].Bool();
  style.include_usage = body["stream_options"]["include_usage"].Bool();
  style.token_ids = body["return_token_ids"].Bool();
  style.tokens_as_ids = body["return_tokens_as_token_ids"].Bool();
  request.set_return_token_ids(style.token_ids);
  request.set_return_progress(style.stream);
  return request;
}

// ---- The routes ----

// A text or a list of ids is one prompt; any other list holds several.
std::vector<Field> SplitPrompts(const Field& prompt) {
  const Json& json = prompt.json();
  if (!json.is_array() || json.empty() || json.front().is_number()) return {prompt};
  return prompt.Items(kMaxPrompts);
}

Completion MapCompletion(Field& body) {
  Completion completion;
  v1::GenerateRequest shared = ReadShared(body, completion.style);
  // An explicit null asks for as many as fit.
  if (!shared.has_max_tokens() && !body.json().contains("max_tokens")) {
    shared.set_max_tokens(std::max(kDefaultCompletionTokens, shared.min_tokens()));
  }
  shared.set_echo(body["echo"].Bool());
  if (const Field logprobs = body["logprobs"]) {
    completion.style.logprobs = true;
    shared.set_logprobs(logprobs.Int());
    shared.set_prompt_logprobs(shared.echo());
  }

  const Field prompt = shared.has_context() ? body["prompt"] : Required(body["prompt"]);
  const std::vector<Field> prompts = SplitPrompts(prompt);
  if (std::ssize(prompts) * completion.style.choices > kMaxAnswers) {
    prompt.Refuse(Cat("its number of prompts times n must be at most ", kMaxAnswers));
  }
  if (prompts.size() > 1 && shared.context().keep()) prompt.Refuse("must be single with `keep`");
  // Each prompt gets a copy of the rest, which is small in any request that could be valid.
  if (prompts.size() > 1 && shared.ByteSizeLong() > 2 * kMaxStops * kMaxStopBytes) {
    prompt.Refuse("must be single when the other fields are this large");
    return completion;
  }
  for (const Field& one : prompts) {
    v1::GenerateRequest& request = completion.requests.emplace_back(shared);
    if (one.json().is_array()) {
      CopyIds(one, *request.mutable_tokens()->mutable_ids());
    } else if (one) {
      request.set_text(one.Text());
    }
  }
  return completion;
}

Completion MapChatCompletion(Field& body) {
  Completion completion{.style = {.chat = true}};
  v1::GenerateRequest request = ReadShared(body, completion.style);
  *request.mutable_chat() = ReadChat(body);
  const Field parallel = body["parallel_tool_calls"];
  completion.style.one_call = parallel && !parallel.Bool();
  completion.style.logprobs = body["logprobs"].Bool();
  const Field alternatives = body["top_logprobs"];
  if (completion.style.logprobs) {
    request.set_logprobs(alternatives.Int());
  } else if (alternatives.Int() != 0) {
    alternatives.Refuse("needs \"logprobs\": true");
  }
  completion.requests.push_back(std::move(request));
  return completion;
}

void CheckModel(Field& body, std::string_view served) {
  const Field model = body["model"];
  if (model.Text().empty() || model.Text() == served) return;
  model.Refuse(Cat("this server has only ", served), absl::StatusCode::kNotFound);
}

}  // namespace

absl::StatusOr<Completion> ParseCompletion(std::string_view body) {
  return MapBody<Completion>(body, MapCompletion);
}

absl::StatusOr<Completion> ParseChatCompletion(std::string_view body) {
  return MapBody<Completion>(body, MapChatCompletion);
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenize(std::string_view body, std::string_view served) {
  return MapBody<v1::TokenizeRequest>(body, [served](Field& fields) {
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
    return request;
  });
}

absl::StatusOr<v1::DetokenizeRequest> ParseDetokenize(std::string_view body,
                                                      std::string_view served) {
  return MapBody<v1::DetokenizeRequest>(body, [served](Field& fields) {
    v1::DetokenizeRequest request;
    CheckModel(fields, served);
    CopyIds(Required(fields["tokens"]), *request.mutable_ids());
    request.set_skip_special_tokens(fields["skip_special_tokens"].Bool());
    return request;
  });
}

absl::Status WithHttpField(const absl::Status& error, const AnswerStyle& style) {
  const std::string field = FieldOf(error);
  const std::string_view prompt = style.chat ? "messages" : "prompt";
  // The first prefix that matches is replaced.
  const std::pair<std::string_view, std::string_view> renames[] = {
      {"sampling.", ""},
      {"chat.tools_json", "tools"},
      {"chat.required_tool", "tool_choice"},
      {"chat.template_kwargs_json", "chat_template_kwargs"},
      {"chat.", ""},
      {"chat", prompt},
      {"prompt_logprobs", "echo"},
      {"prompt", prompt},
      {"text", prompt},
      {"tokens.ids", prompt},
      {"tokens", prompt},
      {"ids", "tokens"},
      {"logprobs", style.chat ? "top_logprobs" : "logprobs"},
      {"max_tokens", style.says_max_completion_tokens ? "max_completion_tokens" : "max_tokens"}};
  for (const auto& [from, to] : renames) {
    if (field.starts_with(from)) return WithField(error, Cat(to, field.substr(from.size())));
  }
  return error;
}

}  // namespace longleaf
