#include "coordinator/http/openai_response.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "coordinator/call.h"

namespace longleaf {
namespace {

using Scores = google::protobuf::RepeatedPtrField<v1::TokenLogprob>;

int HttpStatus(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kAborted:
      return 409;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kCancelled:
      return 503;
    case absl::StatusCode::kDeadlineExceeded:
      return 504;
    default:
      return 500;
  }
}

Json FinishReason(v1::FinishReason reason) {
  switch (reason) {
    case v1::FINISH_REASON_STOP:
      return "stop";
    case v1::FINISH_REASON_LENGTH:
      return "length";
    case v1::FINISH_REASON_TOOL_CALLS:
      return "tool_calls";
    default:
      return nullptr;
  }
}

Json Ids(const google::protobuf::RepeatedField<int32_t>& ids) {
  return Json::array_t(ids.begin(), ids.end());
}

// A float widens exactly, and the double is printed so that it round-trips. JSON has no infinity;
// -9999 is what OpenAI gives in its place.
Json Logprob(const v1::TokenLogprob& token) {
  if (!token.has_logprob()) return nullptr;
  return std::isfinite(token.logprob()) ? double{token.logprob()} : -9999.0;
}

// Part of a character is spelled in bytes, so that two such tokens stay two keys.
std::string TokenName(const v1::TokenLogprob& token, const AnswerStyle& style) {
  if (style.tokens_as_ids) return Cat("token_id:", token.id());
  if (token.text() == token.raw() || token.text().find("\uFFFD") == std::string::npos) {
    return token.text();
  }
  std::string name = "bytes:";
  for (const unsigned char byte : token.raw()) absl::StrAppendFormat(&name, "\\x%02x", byte);
  return name;
}

Json ChatToken(const v1::TokenLogprob& token, const AnswerStyle& style) {
  return {{"token", TokenName(token, style)},
          {"logprob", Logprob(token)},
          {"bytes", std::vector<uint8_t>(token.raw().begin(), token.raw().end())}};
}

Json ChatLogprobs(const Scores& tokens, const AnswerStyle& style) {
  Json content = Json::array();
  for (const v1::TokenLogprob& token : tokens) {
    Json entry = ChatToken(token, style);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const v1::TokenLogprob& other : token.alternatives())
      top.push_back(ChatToken(other, style));
    content.push_back(std::move(entry));
  }
  return {{"content", std::move(content)}};
}

// The token that was chosen is always among them.
Json TopLogprobs(const v1::TokenLogprob& token, const AnswerStyle& style) {
  if (!token.has_logprob()) return nullptr;
  Json top = Json::object();
  for (const v1::TokenLogprob& other : token.alternatives()) {
    top.emplace(TokenName(other, style), Logprob(other));
  }
  top.emplace(TokenName(token, style), Logprob(token));
  return top;
}

// Advances `characters` past the tokens.
Json TextLogprobs(const Scores& prompt, const v1::Choice& choice, const AnswerStyle& style,
                  size_t& characters) {
  Json::array_t names, logprobs, tops, offsets;
  for (const Scores* tokens : {&prompt, &choice.logprobs()}) {
    for (const v1::TokenLogprob& token : *tokens) {
      names.emplace_back(TokenName(token, style));
      logprobs.push_back(Logprob(token));
      tops.push_back(TopLogprobs(token, style));
      offsets.emplace_back(characters);
      // An echo lacks the BOS that the tokenizer added.
      const bool opens = tokens == &prompt && offsets.size() == 1;
      if (opens && !token.raw().starts_with(' ') && !choice.text().starts_with(token.raw()))
        continue;
      characters += std::ranges::count_if(token.raw(), [](char c) { return (c & 0xC0) != 0x80; });
    }
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

std::string Event(const Json& json) { return Cat("data: ", Dump(json), "\n\n"); }

}  // namespace

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

HttpResponse ErrorResponse(const absl::Status& error) {
  const std::string field = FieldOf(error);
  const absl::Status shown = field.empty() ? error : Annotate(error, field);
  const absl::Duration wait = RetryHintOf(error).value_or(absl::ZeroDuration());
  return ErrorResponse(HttpStatus(error.code()), StdView(shown.message()), field,
                       std::max(1, static_cast<int>(std::ceil(absl::ToDoubleSeconds(wait)))));
}

AnswerWriter::AnswerWriter(const AnswerStyle& style, size_t prompts, std::string_view id,
                           int64_t created)
    : style_(style),
      id_(Cat(style.chat ? "chatcmpl-" : "cmpl-", id)),
      created_(created),
      prompts_(prompts) {}

std::string AnswerWriter::Whole(std::span<const v1::GenerateResponse> answers) {
  Json choices = Json::array();
  for (size_t prompt = 0; prompt < answers.size(); ++prompt) {
    Absorb(prompt, answers[prompt]);
    for (const v1::Choice& choice : answers[prompt].choices()) {
      choices.push_back(Choice(prompt, choice));
    }
  }
  Json envelope = Envelope(std::move(choices));
  if (style_.chat && style_.token_ids) {
    envelope["prompt_token_ids"] = Ids(prompts_[0].prompt_token_ids());
  }
  AddTotals(envelope);
  return Dump(envelope);
}

std::string AnswerWriter::Events(size_t prompt, const v1::GenerateResponse& piece) {
  Absorb(prompt, piece);
  std::string events;
  const auto add = [&](const v1::Choice& choice) {
    const bool first = written_.empty();
    Json envelope = Envelope(Json::array({Choice(prompt, choice)}));
    if (first && style_.chat && style_.token_ids) {
      envelope["prompt_token_ids"] = Ids(prompts_[0].prompt_token_ids());
    }
    if (style_.include_usage) envelope["usage"] = nullptr;
    events += Event(envelope);
  };
  // OpenAI's own client loses track of choices unless each opens empty, and in order.
  if (style_.chat && written_.empty() && !piece.choices().empty()) {
    for (v1::Choice opening; opening.index() < style_.choices;
         opening.set_index(opening.index() + 1)) {
      add(opening);
    }
  }
  for (const v1::Choice& choice : piece.choices()) add(choice);
  return events;
}

std::string AnswerWriter::LastEvents() const {
  constexpr char kDone[] = "data: [DONE]\n\n";
  if (!style_.include_usage) return kDone;
  Json envelope = Envelope(Json::array());
  AddTotals(envelope);
  return Event(envelope) + kDone;
}

void AnswerWriter::Absorb(size_t prompt, const v1::GenerateResponse& piece) {
  v1::GenerateResponse& kept = prompts_[prompt];
  if (!piece.model().empty()) model_ = piece.model();
  if (piece.has_seed()) kept.set_seed(piece.seed());
  kept.mutable_prompt_token_ids()->MergeFrom(piece.prompt_token_ids());
  kept.mutable_prompt_logprobs()->MergeFrom(piece.prompt_logprobs());
  if (piece.has_usage()) *kept.mutable_usage() = piece.usage();
  if (piece.has_context()) *kept.mutable_context() = piece.context();
}

Json AnswerWriter::Envelope(Json choices) const {
  const char* chat_object = style_.stream ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", style_.chat ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_},
          {"choices", std::move(choices)}};
}

void AnswerWriter::AddTotals(Json& envelope) const {
  const auto sum = [this](int32_t (v1::Usage::*count)() const) {
    int64_t total = 0;
    for (const v1::GenerateResponse& prompt : prompts_) total += (prompt.usage().*count)();
    return total;
  };
  using Usage = v1::Usage;
  const int64_t accepted = sum(&Usage::accepted_tokens);
  envelope["usage"] = {
      {"prompt_tokens", sum(&Usage::prompt_tokens)},
      {"completion_tokens", sum(&Usage::completion_tokens)},
      {"total_tokens", sum(&Usage::prompt_tokens) + sum(&Usage::completion_tokens)},
      {"prompt_tokens_details", {{"cached_tokens", sum(&Usage::cached_tokens)}}},
      {"completion_tokens_details",
       {{"accepted_prediction_tokens", accepted},
        {"rejected_prediction_tokens", sum(&Usage::draft_tokens) - accepted},
        {"drafts", sum(&Usage::drafts)}}}};
  if (prompts_.size() > 1) return;
  const v1::GenerateResponse& only = prompts_.front();
  envelope["seed"] = only.seed();
  if (only.has_context()) {
    envelope["context"] = {{"name", only.context().name()}, {"length", only.context().length()}};
    if (only.context().warnings_size() > 0) {
      envelope["context"]["warnings"] = only.context().warnings();
    }
  }
}

Json AnswerWriter::Choice(size_t prompt, const v1::Choice& choice) {
  const size_t index = prompt * style_.choices + choice.index();
  const auto [entry, first] = written_.try_emplace(index);
  Written& written = entry->second;
  const v1::GenerateResponse& opening =
      first ? prompts_[prompt] : v1::GenerateResponse::default_instance();

  Json json = {{"index", index}};
  Json logprobs;
  if (style_.chat) {
    json[style_.stream ? "delta" : "message"] = Message(choice, first, written);
    if (style_.logprobs) logprobs = ChatLogprobs(choice.logprobs(), style_);
  } else {
    json["text"] = choice.text();
    if (style_.logprobs) {
      logprobs = TextLogprobs(opening.prompt_logprobs(), choice, style_, written.characters);
    }
    if (style_.token_ids && first) json["prompt_token_ids"] = Ids(opening.prompt_token_ids());
  }
  if (style_.token_ids) json["token_ids"] = Ids(choice.token_ids());
  json["logprobs"] = std::move(logprobs);
  json["finish_reason"] = FinishReason(choice.finish_reason());
  if (choice.has_stop_string()) json["stop_reason"] = choice.stop_string();
  if (choice.has_stop_token_id()) json["stop_reason"] = choice.stop_token_id();
  return json;
}

Json AnswerWriter::Message(const v1::Choice& choice, bool first, Written& written) const {
  Json message = Json::object();
  if (first) message["role"] = "assistant";
  const bool only_calls = choice.text().empty() && !choice.tool_calls().empty();
  message["content"] = only_calls ? Json() : Json(choice.text());
  if (!choice.reasoning().empty()) {  // Clients know it by one name or the other.
    message["reasoning"] = choice.reasoning();
    message["reasoning_content"] = choice.reasoning();
  }
  for (const v1::ToolCall& call : choice.tool_calls()) {
    if (style_.one_call && written.calls > 0) break;
    Json entry = {{"id", call.id()},
                  {"type", "function"},
                  {"function", {{"name", call.name()}, {"arguments", call.arguments_json()}}}};
    if (style_.stream) entry["index"] = written.calls;
    message["tool_calls"].push_back(std::move(entry));
    ++written.calls;
  }
  return message;
}

}  // namespace longleaf
