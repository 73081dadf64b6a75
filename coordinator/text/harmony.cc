#include "coordinator/text/harmony.h"

#include <algorithm>
#include <utility>

namespace longleaf {
namespace {

using harmony::kChannel;
using harmony::kEnds;
using harmony::kMessage;

constexpr std::string_view kRecipient = "to=";
constexpr std::string_view kFunctions = "functions.";
constexpr size_t kMaxHeaderBytes = 2 * kMaxCallNameBytes;

// The word that follows `lead`, or nothing.
std::string_view WordAfter(std::string_view lead, std::string_view header) {
  const size_t at = header.find(lead);
  if (at == header.npos) return "";
  header.remove_prefix(at + lead.size());
  return header.substr(0, std::min(header.find_first_of(" \t\r\n"), header.find("<|")));
}

bool MayBeHeader(std::string_view text) {
  const auto fits = [start = Trim(text)](std::string_view lead) {
    return start.starts_with(lead) || lead.starts_with(start);
  };
  return text.size() <= kMaxHeaderBytes && (fits("<|") || fits(kRecipient));
}

}  // namespace

bool IsHarmonyToken(std::string_view text) {
  return text == kChannel || text == harmony::kConstrain || text == kMessage ||
         std::ranges::count(kEnds, text) > 0;
}

bool EndsInHarmonyText(std::string_view prompt) {
  const size_t text = prompt.rfind(kMessage);
  const auto follows = [&](std::string_view end) { return prompt.find(end, text) != prompt.npos; };
  return text != prompt.npos && std::ranges::none_of(kEnds, follows);
}

HarmonyParser::HarmonyParser(const ReplyFormat& format)
    : format_(format),
      calls_(format),
      state_(format.reasoning == Reasoning::kNone ? State::kContent : State::kHeader) {}

void HarmonyParser::Put(char byte, Reply& reply) {
  if (state_ == State::kHeader) return PutHeader(byte, reply);
  if (state_ != State::kCall) return PutText(byte, reply);
  if (!calls_.Put(byte, reply)) EndCall(reply);
}

void HarmonyParser::Finish(Reply& reply) {
  if (state_ == State::kCall) EndCall(reply);
  if (state_ != State::kHeader) Emit(std::exchange(held_, {}), reply);
}

void HarmonyParser::PutHeader(char byte, Reply& reply) {
  held_ += byte;
  if (held_.ends_with(kMessage)) return StartMessage(std::exchange(held_, {}), reply);
  if (MayBeHeader(held_)) return;
  // The model has left the header out.
  StartMessage("", reply);
  for (const char again : std::exchange(held_, {})) Put(again, reply);
}

void HarmonyParser::StartMessage(std::string_view header, Reply& reply) {
  message_begun_ = false;
  if (const std::string_view tool = ToolIn(header); !tool.empty()) {
    state_ = State::kCall;
    calls_.StartArguments(std::string(tool), reply);
  } else {
    state_ = WordAfter(kChannel, header) == "analysis" ? State::kReasoning : State::kContent;
  }
}

// The recipient stands before or after the channel. One that is no function, such as the browser
// that the model was trained with, gets no call.
std::string_view HarmonyParser::ToolIn(std::string_view header) const {
  if (format_.calls == nullptr) return "";
  const std::string_view recipient = WordAfter(kRecipient, header);
  if (recipient.starts_with(kFunctions)) return recipient.substr(kFunctions.size());
  return std::ranges::count(format_.tools, recipient, &Tool::name) > 0 ? recipient : "";
}

void HarmonyParser::PutText(char byte, Reply& reply) {
  held_ += byte;
  // In a constrained answer nothing is a marker. A call may end the prompt's message instead.
  const bool may_call = format_.calls != nullptr && format_.reasoning == Reasoning::kNone;
  const bool may_end =
      format_.held != Held::kAll || state_ != State::kContent || (may_call && !has_content_);
  const auto starts_end = [this](std::string_view end) { return end.starts_with(held_); };
  while (!held_.empty() && !(may_end && std::ranges::any_of(kEnds, starts_end))) {
    Emit(held_.substr(0, 1), reply);
    held_.erase(0, 1);
  }
  if (std::ranges::count(kEnds, held_) == 0) return;
  state_ = State::kHeader;
  if (held_ != harmony::kStart) held_.clear();
}

void HarmonyParser::Emit(std::string_view text, Reply& reply) {
  if (text.empty() || (state_ == State::kAfterCall && Trim(text).empty())) return;
  if (state_ == State::kAfterCall) state_ = State::kContent;
  std::string& out = in_reasoning() ? reply.reasoning : reply.content;
  const bool follows_text = std::exchange(in_reasoning() ? has_reasoning_ : has_content_, true);
  if (!std::exchange(message_begun_, true) && follows_text) out += '\n';
  out += text;
}

void HarmonyParser::EndCall(Reply& reply) {
  const CallParser::Rest rest = calls_.EndBlock();
  state_ = rest.had_call ? State::kAfterCall : State::kContent;
  Emit(rest.text, reply);
  for (const char byte : rest.unread) Put(byte, reply);
}

}  // namespace longleaf
