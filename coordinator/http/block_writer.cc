#include "coordinator/http/block_writer.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace longleaf {

std::string BlockWriter::Whole(std::span<const v1::GenerateResponse> answers) {
  Absorb(answers.front());
  for (const v1::Choice& choice : answers.front().choices()) {
    if (!choice.reasoning().empty()) {
      blocks_.push_back({Block::kReasoning, blocks_.size(), choice.reasoning()});
    }
    if (!choice.text().empty()) blocks_.push_back({Block::kText, blocks_.size(), choice.text()});
    for (const v1::ToolCall& call : choice.tool_calls()) {
      blocks_.push_back(
          {Block::kCall, blocks_.size(), call.arguments_json(), call.id(), call.name()});
    }
  }
  return OnWhole();
}

std::string BlockWriter::Events(size_t /*prompt*/, const v1::GenerateResponse& piece) {
  Absorb(piece);
  if (!piece.has_progress() && piece.choices().empty()) return "";
  std::string events = std::exchange(started_, true) ? "" : OnStart();
  for (const v1::Choice& choice : piece.choices()) events += Take(choice);
  return events;
}

std::string BlockWriter::LastEvents() {
  std::string events = blocks_.empty() ? "" : OnClose(blocks_.back());
  return std::move(events += OnEnd());
}

size_t BlockWriter::kept_bytes() const {
  size_t bytes = 0;
  for (const Block& block : blocks_) bytes += block.text.size();
  return bytes;
}

std::string BlockWriter::Event(std::string_view type, std::string_view data) {
  return Cat("event: ", type, "\ndata: ", data, "\n\n");
}

void BlockWriter::Absorb(const v1::GenerateResponse& piece) {
  if (!piece.model().empty()) facts_.set_model(piece.model());
  if (piece.has_seed()) facts_.set_seed(piece.seed());
  if (piece.has_progress()) *facts_.mutable_progress() = piece.progress();
  if (piece.has_usage()) *facts_.mutable_usage() = piece.usage();
  if (piece.has_context()) *facts_.mutable_context() = piece.context();
  for (const v1::Choice& choice : piece.choices()) {
    ending_.set_finish_reason(choice.finish_reason());
    if (choice.has_stop_string()) ending_.set_stop_string(choice.stop_string());
  }
}

// A piece does not say in what order its parts were made. Its text goes after the call that is
// under way, and before any new one.
std::string BlockWriter::Take(const v1::Choice& choice) {
  const auto is_whole = [&](const std::string& id) {
    return std::ranges::count(choice.tool_calls(), id, &v1::ToolCall::id) > 0;
  };
  if (!blocks_.empty() && is_whole(blocks_.back().call_id)) blocks_.back().unfinished = false;
  std::string events;
  const auto add = [&](const v1::ToolCallPiece& piece) {
    if (!piece.id().empty()) {
      events += Open({.kind = Block::kCall,
                      .call_id = piece.id(),
                      .name = piece.name(),
                      .unfinished = !is_whole(piece.id())});
    }
    events += Extend(piece.arguments());
  };
  const auto& pieces = choice.tool_call_pieces();
  const auto new_calls = std::ranges::find_if(pieces, [](auto& one) { return !one.id().empty(); });
  std::for_each(pieces.begin(), new_calls, add);
  events += Say(Block::kReasoning, choice.reasoning());
  events += Say(Block::kText, choice.text());
  std::for_each(new_calls, pieces.end(), add);
  return events;
}

std::string BlockWriter::Open(Block block) {
  const std::string closing = blocks_.empty() ? "" : OnClose(blocks_.back());
  block.index = blocks_.size();
  blocks_.push_back(std::move(block));
  return closing + OnOpen(blocks_.back());
}

std::string BlockWriter::Extend(const std::string& text) {
  if (text.empty()) return "";
  blocks_.back().text += text;
  return OnDelta(blocks_.back(), text);
}

std::string BlockWriter::Say(Block::Kind kind, const std::string& text) {
  if (text.empty()) return "";
  const std::string opening = blocks_.empty() || blocks_.back().kind != kind ? Open({kind}) : "";
  return opening + Extend(text);
}

}  // namespace longleaf
