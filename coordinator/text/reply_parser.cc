// Every decision is taken on one byte at a time, so the cuts between pieces cannot matter.
#include "coordinator/text/reply_parser.h"

#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/json.h"
#include "base/status.h"

namespace longleaf {
namespace {

constexpr std::string_view kToolCall = "<tool_call>";
constexpr std::string_view kEndToolCall = "</tool_call>";
constexpr std::string_view kPythonTag = "<|python_tag|>";

std::optional<ToolCall> ParseCall(std::string_view text, ToolFormat format) {
  const absl::StatusOr<Json> call = ParseJson(text);
  if (!call.ok()) return std::nullopt;
  const auto name = call->find("name");
  if (name == call->end() || !name->is_string() || name->get<std::string>().empty()) {
    return std::nullopt;
  }

  // Models of either family mix up the two words.
  const auto given = call->find(call->contains("arguments") ? "arguments" : "parameters");
  if (given == call->end()) {
    // Without a tag around it, an object with only a name is an ordinary answer.
    if (format != ToolFormat::kHermes || call->size() > 1) return std::nullopt;
    return ToolCall{name->get<std::string>(), "{}"};
  }
  const absl::StatusOr<Json> arguments =
      given->is_string() ? ParseJson(given->get<std::string>()) : absl::StatusOr<Json>(*given);
  if (!arguments.ok() || !arguments->is_object()) return std::nullopt;
  return ToolCall{name->get<std::string>(), arguments->dump()};
}

}  // namespace

void Reply::Append(Reply more) {
  content += more.content;
  reasoning += more.reasoning;
  for (ToolCall& call : more.tool_calls) tool_calls.push_back(std::move(call));
}

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(format),
      state_(format.reasoning == Reasoning::kOpen ? State::kReasoning : State::kStart) {}

Reply ReplyParser::Feed(std::string_view text) {
  if (format_.tools == ToolFormat::kNone && format_.reasoning == Reasoning::kNone) {
    return {.content = std::string(text)};
  }
  for (const char byte : text) state_ == State::kCall ? PutCall(byte) : PutText(byte);
  return std::exchange(reply_, {});
}

Reply ReplyParser::Finish() {
  if (state_ == State::kCall) AbandonCall();
  for (const char byte : std::exchange(marker_, {})) Emit(byte);
  if (state_ == State::kStart || state_ == State::kContent) reply_.content += space_;
  return std::exchange(reply_, {});
}

std::string_view ReplyParser::held_space() const {
  const bool in_content = state_ == State::kContent ||
                          (state_ == State::kStart && format_.reasoning == Reasoning::kNone);
  return in_content ? std::string_view(space_) : "";
}

void ReplyParser::PutText(char byte) {
  marker_ += byte;
  while (!marker_.empty() && !MatchMarker()) {
    Emit(marker_.front());
    marker_.erase(0, 1);
  }
}

// Whether marker_ starts a marker that means something here. Acts on it once it is whole.
bool ReplyParser::MatchMarker() {
  const auto leads_to = [this](std::string_view marker, State next) {
    if (marker != marker_) return marker.starts_with(marker_);
    state_ = next;
    marker_.clear();
    if (next != State::kCall) {
      space_.clear();
      return true;
    }
    call_ = marker;
    braces_ = marker == "{" ? 1 : 0;
    json_start_ = marker == "{" ? 0 : marker.size();
    in_string_ = escaped_ = false;
    return true;
  };
  const ReasoningTags& tags = format_.tags;
  if (state_ == State::kReasoning) return leads_to(tags.close, State::kAfterReasoning);
  if (state_ == State::kStart && format_.reasoning == Reasoning::kMayOpen) {
    if (leads_to(tags.open, State::kReasoning)) return true;
    if (tags.closes_alone && leads_to(tags.close, State::kAfterReasoning)) return true;
  }
  if (format_.tools == ToolFormat::kHermes) return leads_to(kToolCall, State::kCall);
  if (format_.tools == ToolFormat::kNone) return false;
  return leads_to(kPythonTag, State::kCall) ||
         (state_ != State::kContent && leads_to("{", State::kCall));
}

void ReplyParser::Emit(char byte) {
  const bool reasoning = state_ == State::kReasoning;
  const bool between_calls =
      byte == ';' && state_ == State::kAfterCall && format_.tools == ToolFormat::kLlama3;
  if (absl::ascii_isspace(byte) || between_calls) {
    const bool leading = reasoning ? !has_reasoning_ : state_ == State::kAfterReasoning;
    if (!leading) space_ += byte;
    return;
  }
  (reasoning ? reply_.reasoning : reply_.content).append(space_).push_back(byte);
  space_.clear();
  has_reasoning_ |= reasoning;
  if (!reasoning) state_ = State::kContent;
}

// Follows the call's JSON just enough to tell its end from the same text inside a string.
void ReplyParser::PutCall(char byte) {
  call_ += byte;
  if (in_string_) {
    // JSON has no line break in a string, so one ends a string whose quote went missing.
    in_string_ = byte != '\n' && (escaped_ || byte != '"');
    escaped_ = in_string_ && !escaped_ && byte == '\\';
    return;
  }
  in_string_ = byte == '"';
  braces_ += (byte == '{') - (byte == '}');
  const std::string_view json = std::string_view(call_).substr(json_start_);
  if (format_.tools == ToolFormat::kHermes) {
    if (json.ends_with(kEndToolCall)) CloseCall(json.substr(0, json.size() - kEndToolCall.size()));
  } else if (braces_ <= 0 && !absl::ascii_isspace(byte)) {
    CloseCall(json);
  }
}

void ReplyParser::CloseCall(std::string_view json) {
  std::optional<ToolCall> call = ParseCall(json, format_.tools);
  if (!call) return AbandonCall();
  reply_.tool_calls.push_back(*std::move(call));
  space_.clear();
  state_ = State::kAfterCall;
}

void ReplyParser::AbandonCall() {
  reply_.content.append(space_).append(call_);
  space_.clear();
  state_ = State::kContent;
}

absl::StatusOr<std::string> ForcedCallPrefix(ReplyFormat format, std::string_view function) {
  if (format.tools == ToolFormat::kNone) {
    return InvalidArgument(
        "this model's chat template has neither Qwen's nor Llama 3's form of tool calls, so a call "
        "cannot be forced; set tool_choice to \"auto\" or \"none\"");
  }
  const bool hermes = format.tools == ToolFormat::kHermes;
  std::string prefix =
      Cat(format.reasoning == Reasoning::kOpen ? Cat("\n", format.tags.close, "\n\n") : "",
          hermes ? "<tool_call>\n" : "", "{\"name\": \"");
  if (function.empty()) return prefix;
  const std::string quoted = Json(function).dump(-1, ' ', false, Json::error_handler_t::replace);
  // Stops before the space, which tokenizers join to the brace that follows.
  return Cat(prefix, quoted.substr(1), hermes ? ", \"arguments\":" : ", \"parameters\":");
}

}  // namespace longleaf
