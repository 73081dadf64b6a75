#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/http/dialect.h"

namespace longleaf {

// The Responses and Messages APIs give one answer as a list of blocks, and stream one block at a
// time. This cuts the answer into blocks; a subclass only words them.
class BlockWriter : public AnswerWriter {
 public:
  std::string Whole(std::span<const v1::GenerateResponse> answers) final;
  std::string Events(size_t prompt, const v1::GenerateResponse& piece) final;
  std::string LastEvents() final;
  size_t kept_bytes() const override;

 protected:
  struct Block {
    enum Kind : uint8_t { kReasoning, kText, kCall };

    Kind kind;
    size_t index = 0;
    std::string text;  // A call's arguments.
    std::string call_id;
    std::string name;
    bool unfinished = false;  // A call that has not come whole, and may never.
  };

  // Each returns its events. The prompt's length is known from the start.
  virtual std::string OnStart() = 0;
  virtual std::string OnOpen(const Block& block) = 0;
  virtual std::string OnDelta(const Block& block, const std::string& text) = 0;
  virtual std::string OnClose(const Block& block) = 0;
  virtual std::string OnEnd() = 0;
  // In place of all those, for an answer that is not streamed: returns the body.
  virtual std::string OnWhole() = 0;

  // An event whose data is the JSON text `data`.
  static std::string Event(std::string_view type, std::string_view data);

  const std::vector<Block>& blocks() const { return blocks_; }
  // The model, the seed, the progress, the usage and the context, as far as they have come.
  const v1::GenerateResponse& facts() const { return facts_; }
  // The piece of the choice that has the reason for its end, without its text.
  const v1::Choice& ending() const { return ending_; }

 private:
  void Absorb(const v1::GenerateResponse& piece);
  std::string Take(const v1::Choice& choice);
  std::string Open(Block block);
  std::string Extend(const std::string& text);
  std::string Say(Block::Kind kind, const std::string& text);

  std::vector<Block> blocks_;  // In a stream, the last one is open.
  v1::GenerateResponse facts_;
  v1::Choice ending_;
  bool started_ = false;
};

}  // namespace longleaf
