#pragma once

#include <cstdint>
#include <string>

#include "coordinator/text/scanning.h"

namespace longleaf {

// Turns one call's arguments, as in {city:<|"|>Oslo<|"|>,days:[1,2]}, into JSON as they come. It
// also takes quoted keys and JSON's own strings. It does not check that the result is valid.
class GemmaArguments {
 public:
  // Appends to `json`. The first byte is the opening brace, and it is done at the closing one.
  Scan Put(char byte, std::string& json);

 private:
  enum class State : uint8_t { kValue, kKey, kString, kJsonString };

  Scan PutValue(char byte, std::string& json);
  Scan PutKey(char byte, std::string& json);
  Scan PutBracketOrComma(char byte, std::string& json);
  void PutString(char byte, std::string& json);

  State state_ = State::kValue;
  std::string brackets_;  // Those that are open.
  std::string word_;      // A key, a scalar, or what may be the start of a quote.
  JsonScanner json_string_;
};

}  // namespace longleaf
