// Every decision is taken on one byte at a time, so the cuts between pieces cannot matter.
#include "coordinator/text/reply_parser.h"

#include <algorithm>
#include <utility>

namespace longleaf {

ReplyParser::ReplyParser(const ReplyFormat& format)
    : format_(format),
      bare_openings_(format.BareOpenings()),
      calls_(format),
      state_(format.reasoning == Reasoning::kOpen ? State::kReasoning : State::kStart) {
  if (format.harmony) harmony_.emplace(format);
}

Reply ReplyParser::Feed(std::string_view text) {
  if (!harmony_ && format_.calls == nullptr && format_.reasoning == Reasoning::kNone) {
    return {.content = std::string(text)};
  }
  for (const char byte : text) Put(byte);
  return std::exchange(reply_, {});
}

Reply ReplyParser::Finish() {
  if (harmony_) harmony_->Finish(reply_);
  if (state_ == State::kCalls) EndCalls();
  for (const char byte : std::exchange(marker_, {})) Emit(byte);
  if (state_ == State::kStart || state_ == State::kContent) reply_.content += space_;
  return std::exchange(reply_, {});
}

std::string_view ReplyParser::held_space() const {
  const bool in_content = state_ == State::kContent ||
                          (state_ == State::kStart && format_.reasoning == Reasoning::kNone);
  return in_content ? std::string_view(space_) : "";
}

bool ReplyParser::in_reasoning() const {
  return harmony_ ? harmony_->in_reasoning() : state_ == State::kReasoning;
}

void ReplyParser::Put(char byte) {
  if (harmony_) return harmony_->Put(byte, reply_);
  if (state_ == State::kCalls) {
    if (!calls_.Put(byte, reply_)) EndCalls();
    return;
  }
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
    if (next != State::kCalls) {
      space_.clear();
    } else if (marker == format_.calls->marker) {
      calls_.StartBlock(marker);
    } else {
      calls_.StartBlock("");
      for (const char byte : marker) Put(byte);
    }
    return true;
  };
  const ReasoningTags& tags = format_.tags;
  if (state_ == State::kReasoning) return leads_to(tags.close, State::kAfterReasoning);
  if (state_ == State::kStart && format_.reasoning == Reasoning::kMayOpen) {
    if (leads_to(tags.open, State::kReasoning)) return true;
    if (tags.closes_alone && leads_to(tags.close, State::kAfterReasoning)) return true;
  }
  if (in_answer_tags_) {
    if (leads_to(tags.answer_close, State::kAfterReasoning)) return true;
  } else if (state_ == State::kAfterReasoning && format_.held != Held::kAll &&
             leads_to(tags.answer_open, State::kAfterReasoning)) {
    in_answer_tags_ = marker_.empty();
    return true;
  }
  const bool in_content = state_ == State::kContent;
  if (format_.calls == nullptr || (in_content && format_.held == Held::kAll)) return false;
  if (leads_to(format_.calls->marker, State::kCalls)) return true;
  return (!in_content || format_.held == Held::kCalls) &&
         std::ranges::any_of(bare_openings_, [&](const std::string& opening) {
           return leads_to(opening, State::kCalls);
         });
}

void ReplyParser::Emit(char byte) {
  const bool reasoning = state_ == State::kReasoning;
  if (IsPadding(byte)) {
    const bool leading = reasoning ? !has_reasoning_ : state_ == State::kAfterReasoning;
    if (!leading) space_ += byte;
    return;
  }
  (reasoning ? reply_.reasoning : reply_.content).append(space_).push_back(byte);
  space_.clear();
  has_reasoning_ |= reasoning;
  if (!reasoning) state_ = State::kContent;
}

// Whether the byte is dropped if it turns out to border on reasoning or a call.
bool ReplyParser::IsPadding(char byte) {
  if (state_ == State::kAfterCalls && format_.calls->separator.starts_with(byte)) return true;
  if (format_.held != Held::kAll || state_ == State::kReasoning) return absl::ascii_isspace(byte);
  // A constrained answer keeps its own space.
  return state_ == State::kAfterReasoning && byte == '\n' && breaks_++ < kMaxBreaksAfterReasoning;
}

void ReplyParser::EndCalls() {
  const CallParser::Rest rest = calls_.EndBlock();
  if (rest.had_call) space_.clear();
  state_ = rest.text.empty() ? State::kAfterCalls : State::kContent;
  if (!rest.text.empty()) reply_.content.append(std::exchange(space_, {})).append(rest.text);
  for (const char byte : rest.unread) Put(byte);
}

}  // namespace longleaf
