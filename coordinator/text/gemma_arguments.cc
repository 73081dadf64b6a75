#include "coordinator/text/gemma_arguments.h"

#include <string_view>

#include "coordinator/text/tool_format.h"

namespace longleaf {
namespace {

bool IsOneOf(char byte, std::string_view bytes) { return bytes.find(byte) != bytes.npos; }

std::string_view Unquote(std::string_view key) {
  for (const std::string_view quote : {kGemmaQuote, std::string_view("\"")}) {
    if (key.size() >= 2 * quote.size() && key.starts_with(quote) && key.ends_with(quote)) {
      return key.substr(quote.size(), key.size() - 2 * quote.size());
    }
  }
  return key;
}

}  // namespace

Scan GemmaArguments::Put(char byte, std::string& json) {
  if (state_ == State::kValue) return PutValue(byte, json);
  if (state_ == State::kKey) return PutKey(byte, json);
  if (state_ == State::kString) {
    PutString(byte, json);
    return Scan::kMore;
  }
  if (json_string_.Put(byte) == Scan::kBroken) return Scan::kBroken;
  json += byte;
  if (!json_string_.in_string()) state_ = State::kValue;
  return Scan::kMore;
}

Scan GemmaArguments::PutValue(char byte, std::string& json) {
  if (word_.empty() && absl::ascii_isspace(byte)) return Scan::kMore;
  if (word_.empty() && byte == '"') {
    json_string_.Put(byte);
    json += byte;
    state_ = State::kJsonString;
    return Scan::kMore;
  }
  if (word_.empty() ? byte == kGemmaQuote.front() : kGemmaQuote.starts_with(word_)) {
    word_ += byte;
    if (word_ != kGemmaQuote) return kGemmaQuote.starts_with(word_) ? Scan::kMore : Scan::kBroken;
    word_.clear();
    json += '"';
    state_ = State::kString;
    return Scan::kMore;
  }
  if (IsOneOf(byte, "{}[],")) return PutBracketOrComma(byte, json);
  word_ += byte;
  return absl::ascii_isalnum(byte) || IsOneOf(byte, "+-. \t\r\n") ? Scan::kMore : Scan::kBroken;
}

Scan GemmaArguments::PutKey(char byte, std::string& json) {
  if (word_.empty() && absl::ascii_isspace(byte)) return Scan::kMore;
  if (word_.empty() && byte == '}') return PutBracketOrComma(byte, json);
  if (byte != ':') {
    word_ += byte;
    return Scan::kMore;
  }
  json.append(QuoteJson(Unquote(Trim(word_)))).push_back(byte);
  word_.clear();
  state_ = State::kValue;
  return Scan::kMore;
}

// It also ends a scalar.
Scan GemmaArguments::PutBracketOrComma(char byte, std::string& json) {
  json.append(FromPython(Trim(word_))).push_back(byte);
  word_.clear();
  const bool closes = IsOneOf(byte, "}]");
  if (closes) brackets_.pop_back();
  if (IsOneOf(byte, "{[")) brackets_ += byte;
  state_ = !closes && brackets_.ends_with('{') ? State::kKey : State::kValue;
  return brackets_.empty() ? Scan::kDone : Scan::kMore;
}

void GemmaArguments::PutString(char byte, std::string& json) {
  word_ += byte;
  while (!kGemmaQuote.starts_with(word_)) {
    AppendJsonEscaped(json, word_.substr(0, 1));
    word_.erase(0, 1);
  }
  if (word_ != kGemmaQuote) return;
  word_.clear();
  json += '"';
  state_ = State::kValue;
}

}  // namespace longleaf
