#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "coordinator/text/tokenizer.h"

namespace longleaf {

// Decodes one token at a time. Every piece is valid UTF-8, and together they equal
// Tokenizer::Decode of all the ids. For one thread at a time.
class StreamDecoder {
 public:
  // The ids to come continue `prompt`, so they keep a leading space unless the prompt has no text.
  StreamDecoder(Tokenizer tokenizer, bool skip_special, std::span<const int32_t> prompt = {});

  // The characters that this token completes; perhaps none.
  std::string Add(int32_t id);

  // U+FFFD if the stream ended inside a character, or else nothing.
  std::string Finish();

 private:
  std::string_view VisibleBytes(int32_t id) const;

  Tokenizer tokenizer_;
  bool skip_special_;
  bool drop_space_;
  std::string pending_;  // The start of a character.
};

}  // namespace longleaf
