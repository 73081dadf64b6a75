#include "coordinator/http/openai_writer.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"

namespace longleaf {
namespace {

using Scores = google::protobuf::RepeatedPtrField<v1::TokenLogprob>;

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

// vLLM's form. The prompt's own token has a rank only if it is among the alternatives.
std::string PromptLogprob(const v1::TokenLogprob& token) {
  Json place;
  const auto put = [&](const v1::TokenLogprob& one, Json rank) {
    place[Cat(one.id())] = {
        {"logprob", Logprob(one)}, {"rank", std::move(rank)}, {"decoded_token", one.text()}};
  };
  if (token.has_logprob()) put(token, nullptr);
  for (int i = 0; i < token.alternatives_size(); ++i) put(token.alternatives(i), i + 1);
  return Dump(place);
}

Json CallJson(const std::string& id, const std::string& name, const std::string& arguments) {
  if (id.empty()) return {{"function", {{"arguments", arguments}}}};
  return {
      {"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}};
}

std::string Event(const Json& json) { return Cat("data: ", Dump(json), "\n\n"); }

}  // namespace

CompletionWriter::CompletionWriter(const AnswerStyle& style, size_t prompts, std::string_view id)
    : style_(style),
      id_(Cat(style.chat ? "chatcmpl-" : "cmpl-", id)),
      created_(absl::ToUnixSeconds(absl::Now())),
      prompts_(prompts) {}

std::string CompletionWriter::Whole(std::span<const v1::GenerateResponse> answers) {
  const auto add_scores = [this](std::string& object, size_t prompt) {
    if (!style_.prompt_logprobs) return;
    AddMember(object, "prompt_logprobs",
              ListText(prompts_[prompt].prompt_logprobs(), PromptLogprob));
  };
  std::vector<std::string> choices;
  for (size_t prompt = 0; prompt < answers.size(); ++prompt) {
    Absorb(prompt, answers[prompt]);
    for (const v1::Choice& choice : answers[prompt].choices()) {
      choices.push_back(Dump(Choice(prompt, choice)));
      if (!style_.chat) add_scores(choices.back(), prompt);
    }
  }
  Json envelope = Envelope({});
  envelope.erase("choices");
  if (style_.chat && style_.token_ids) {
    envelope["prompt_token_ids"] = Ids(prompts_[0].prompt_token_ids());
  }
  AddTotals(envelope);
  std::string text = Dump(envelope);
  AddMember(text, "choices", ListText(std::exchange(choices, {}), std::identity()));
  if (style_.chat) add_scores(text, 0);
  return text;
}

std::string CompletionWriter::Events(size_t prompt, const v1::GenerateResponse& piece) {
  Absorb(prompt, piece);
  std::string events;
  const auto add = [&](const v1::Choice& choice) {
    const bool first = characters_.empty();
    Json envelope = Envelope(Json::array({Choice(prompt, choice)}));
    if (first && style_.chat && style_.token_ids) {
      envelope["prompt_token_ids"] = Ids(prompts_[0].prompt_token_ids());
    }
    if (style_.include_usage) envelope["usage"] = nullptr;
    events += Event(envelope);
  };
  // OpenAI's own client loses track of choices unless each opens empty, and in order.
  if (style_.chat && characters_.empty() && !piece.choices().empty()) {
    for (v1::Choice opening; opening.index() < style_.choices;
         opening.set_index(opening.index() + 1)) {
      add(opening);
    }
  }
  for (const v1::Choice& choice : piece.choices()) add(choice);
  return events;
}

std::string CompletionWriter::LastEvents() {
  constexpr char kDone[] = "data: [DONE]\n\n";
  if (!style_.include_usage) return kDone;
  Json envelope = Envelope(Json::array());
  AddTotals(envelope);
  return Event(envelope) + kDone;
}

std::string CompletionWriter::ErrorEvents(const HttpError& error) {
  return Cat("data: ", ErrorResponse(error).body, "\n\n");
}

void CompletionWriter::Absorb(size_t prompt, const v1::GenerateResponse& piece) {
  v1::GenerateResponse& kept = prompts_[prompt];
  if (!piece.model().empty()) model_ = piece.model();
  if (piece.has_seed()) kept.set_seed(piece.seed());
  kept.mutable_prompt_token_ids()->MergeFrom(piece.prompt_token_ids());
  kept.mutable_prompt_logprobs()->MergeFrom(piece.prompt_logprobs());
  if (piece.has_usage()) *kept.mutable_usage() = piece.usage();
  if (piece.has_context()) *kept.mutable_context() = piece.context();
}

Json CompletionWriter::Envelope(Json choices) const {
  const char* chat_object = style_.stream ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", style_.chat ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_},
          {"choices", std::move(choices)}};
}

void CompletionWriter::AddTotals(Json& envelope) const {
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
       {{"reasoning_tokens", sum(&Usage::reasoning_tokens)},
        {"accepted_prediction_tokens", accepted},
        {"rejected_prediction_tokens", sum(&Usage::draft_tokens) - accepted},
        {"drafts", sum(&Usage::drafts)}}}};
  if (prompts_.size() == 1) AddSeedAndContext(prompts_.front(), envelope);
}

Json CompletionWriter::Choice(size_t prompt, const v1::Choice& choice) {
  const size_t index = prompt * style_.choices + choice.index();
  const auto [entry, first] = characters_.try_emplace(index);
  const v1::GenerateResponse& opening =
      first ? prompts_[prompt] : v1::GenerateResponse::default_instance();

  Json json = {{"index", index}};
  Json logprobs;
  if (style_.chat) {
    json[style_.stream ? "delta" : "message"] = Message(choice, first);
    if (style_.logprobs) logprobs = ChatLogprobs(choice.logprobs(), style_);
  } else {
    json["text"] = choice.text();
    if (style_.logprobs) {
      const Scores none;
      const Scores& echoed = style_.echo ? opening.prompt_logprobs() : none;
      logprobs = TextLogprobs(echoed, choice, style_, entry->second);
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

Json CompletionWriter::Message(const v1::Choice& choice, bool first) const {
  Json message = Json::object();
  if (first) message["role"] = "assistant";
  const bool has_calls = !choice.tool_calls().empty() || !choice.tool_call_pieces().empty();
  message["content"] = has_calls && choice.text().empty() ? Json() : Json(choice.text());
  if (!choice.reasoning().empty()) {  // Clients know it by one name or the other.
    message["reasoning"] = choice.reasoning();
    message["reasoning_content"] = choice.reasoning();
  }
  if (style_.stream) {
    for (const v1::ToolCallPiece& piece : choice.tool_call_pieces()) {
      message["tool_calls"].push_back(CallJson(piece.id(), piece.name(), piece.arguments()));
      message["tool_calls"].back()["index"] = piece.index();
    }
  } else {
    for (const v1::ToolCall& call : choice.tool_calls()) {
      message["tool_calls"].push_back(CallJson(call.id(), call.name(), call.arguments_json()));
    }
  }
  return message;
}

}  // namespace longleaf
