#include "coordinator/text/xml_arguments.h"

#include <algorithm>
#include <utility>

namespace longleaf {
namespace {

// Removes and returns what comes before `end`, or everything.
std::string_view TakeUntil(std::string_view& text, std::string_view end) {
  const std::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(taken.size());
  return taken;
}

// Removes the rest of a tag, and returns it without the bracket.
std::string_view TakeTag(std::string_view& text) {
  const std::string_view tag = TakeUntil(text, ">");
  text.remove_prefix(text.empty() ? 0 : 1);
  return tag;
}

// Whether the schema allows the JSON value, other than a string, that `text` starts like.
bool AllowsTypeOf(std::string_view text, const SchemaView& schema) {
  if (text.starts_with('{')) return schema.Allows("object");
  if (text.starts_with('[')) return schema.Allows("array");
  if (text == "true" || text == "false") return schema.Allows("boolean");
  if (text == "null") return schema.Allows("null");
  if (text.empty() || (!absl::ascii_isdigit(text.front()) && text.front() != '-')) return false;
  const bool whole = text.find_first_of(".eE") == text.npos || !schema.Allows("string");
  return schema.Allows("number") || (whole && schema.Allows("integer"));
}

bool RestrictsStrings(const SchemaView& schema) {
  return std::ranges::any_of(std::array{"pattern", "format", "minLength", "maxLength"},
                             [&](const char* keyword) { return !schema.Find(keyword).empty(); });
}

}  // namespace

XmlArguments::XmlArguments(const ToolFormat& format, const Json& schema, bool held)
    : nested_(format.arguments == ArgumentSyntax::kMiniMaxXml),
      start_tag_(nested_ ? "]<]minimax[>[<" : "<parameter="),
      end_tag_(nested_ ? "]<]minimax[>[</" : "</parameter>"),
      call_close_(Trim(format.call_close)),
      parameters_(schema),
      held_(held) {}

Scan XmlArguments::Put(char byte, std::string& json) {
  if (state_ == State::kStartTag) return PutStartTag(byte, json);
  if (state_ == State::kValue) {
    std::string dropped;
    return PutValue(byte, repeated_ ? dropped : json);
  }
  if (byte == '>') state_ = State::kStartTag;
  return Scan::kMore;
}

Scan XmlArguments::PutStartTag(char byte, std::string& json) {
  if (text_.empty() && absl::ascii_isspace(byte)) return Scan::kMore;
  text_ += byte;
  if (text_ == call_close_) {
    json += keys_.empty() ? "{}" : "}";
    return Scan::kDone;
  }
  if (call_close_.starts_with(text_) || start_tag_.starts_with(text_)) return Scan::kMore;
  if (!text_.starts_with(start_tag_) || text_.starts_with(end_tag_) || byte == '\n') {
    return Scan::kBroken;
  }
  if (byte == '>')
    StartValue(text_.substr(start_tag_.size(), text_.size() - start_tag_.size() - 1), json);
  return Scan::kMore;
}

void XmlArguments::StartValue(const std::string& key, std::string& json) {
  state_ = State::kValue;
  text_.clear();
  schema_ = parameters_.Property(key);
  streams_ = schema_->AllowsOnly("string") && schema_->literals().empty() &&
             !(held_ && RestrictsStrings(*schema_));
  streamed_ = 0;
  depth_ = 0;
  json_.reset();
  if (!nested_ && !schema_->Allows("string")) json_.emplace();
  const bool first = keys_.empty();
  repeated_ = !keys_.insert(key).second;
  if (!repeated_) json += Cat(first ? "{" : ",", QuoteJson(key), streams_ ? ":\"" : ":");
}

Scan XmlArguments::PutValue(char byte, std::string& json) {
  if (nested_ && text_.ends_with(start_tag_)) depth_ += byte == '/' ? -1 : 1;
  if (depth_ >= kMaxJsonDepth) return Scan::kBroken;
  text_ += byte;
  if (json_ && json_->Put(byte) == Scan::kBroken) json_.reset();
  if (streams_) StreamString(json);
  const bool in_string = json_ && json_->in_string();
  if (nested_ ? depth_ >= 0 : in_string || !text_.ends_with(end_tag_)) return Scan::kMore;

  std::string_view value(text_.data(), text_.size() - end_tag_.size());
  if (streams_) {
    json += '"';
  } else {
    json += nested_ ? ReadElements(value, *schema_) : ReadScalar(value, *schema_);
  }
  state_ = nested_ ? State::kEndTag : State::kStartTag;
  text_.clear();
  return Scan::kMore;
}

// Holds back what may be the end tag, and the line break before it.
void XmlArguments::StreamString(std::string& json) {
  size_t overlap = std::min(end_tag_.size(), text_.size());
  while (!text_.ends_with(end_tag_.substr(0, overlap))) --overlap;
  std::string_view known(text_.data(), text_.size() - overlap);
  if (!nested_ && known.starts_with('\n')) streamed_ = std::max<size_t>(streamed_, 1);
  if (!nested_ && known.ends_with('\n')) known.remove_suffix(1);
  if (known.size() <= streamed_) return;
  AppendJsonEscaped(json, known.substr(std::exchange(streamed_, known.size())));
}

// Takes one element's content from the start of `text`.
std::string XmlArguments::ReadElements(std::string_view& text, const SchemaView& schema) const {
  const auto at_child = [&] { return !text.empty() && !text.starts_with(end_tag_); };
  const std::string_view own = TakeUntil(text, start_tag_);
  if (!at_child()) {
    if (!Trim(own).empty() || schema.Allows("string")) return ReadScalar(own, schema);
    return schema.Allows("array") ? "[]" : schema.Allows("object") ? "{}" : "null";
  }
  const bool array = schema.Allows("array") && text.starts_with(Cat(start_tag_, "item>"));
  std::string json = array ? "[" : "{";
  for (size_t index = 0; at_child(); ++index) {
    text.remove_prefix(start_tag_.size());
    const std::string key(TakeTag(text));
    json += Cat(index > 0 ? "," : "", array ? "" : QuoteJson(key) + ":");
    json += ReadElements(text, array ? schema.Item(index) : schema.Property(key));
    text.remove_prefix(std::min(text.size(), end_tag_.size()));
    TakeTag(text);
    TakeUntil(text, start_tag_);
  }
  return json + (array ? "]" : "}");
}

std::string XmlArguments::ReadScalar(std::string_view text, const SchemaView& schema) const {
  const std::string_view string = Unpad(text, schema);
  const std::string* nearly = nullptr;
  for (const Json* literal : schema.literals()) {
    const auto* listed = literal->get_ptr<const std::string*>();
    if (listed != nullptr && *listed == string) return QuoteJson(string);
    if (listed != nullptr && Trim(*listed) == Trim(text)) nearly = listed;
  }
  if (nearly != nullptr) return QuoteJson(*nearly);
  const std::string_view json = FromPython(Trim(text));
  if (!AllowsTypeOf(json, schema)) return QuoteJson(string);
  if (const absl::StatusOr<Json> value = ParseJson(json); value.ok()) {
    return value->is_number() ? std::string(json) : value->dump();
  }
  // JSON's grammar has numbers that no double holds.
  return held_ && !schema.Allows("string") ? std::string(json) : QuoteJson(string);
}

// Qwen puts a line break on each side of a value. Around a restricted string, the grammar takes any
// one space or none, so a string that would be too short without it keeps it. A pattern
// is held between line breaks of its own.
std::string_view XmlArguments::Unpad(std::string_view text, const SchemaView& schema) const {
  if (nested_) return text;
  const size_t first = text.find('\n');
  const size_t last = text.rfind('\n');
  if (held_ && !schema.Find("pattern").empty() && first < last &&
      Trim(text.substr(0, first)).empty() && Trim(text.substr(last)).empty()) {
    text = text.substr(first, last - first);
    while (text.starts_with('\n')) text.remove_prefix(1);
    while (text.ends_with('\n')) text.remove_suffix(1);
    return text;
  }
  const bool loose = held_ && RestrictsStrings(schema);
  double spare = std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
  const double characters = spare;
  for (const Json* least : schema.Find("minLength")) {
    if (loose && least->is_number()) spare = std::min(spare, characters - least->get<double>());
  }
  const auto pads = [&](char byte) {
    return (loose ? absl::ascii_isspace(byte) : byte == '\n') && spare-- >= 1;
  };
  if (!text.empty() && pads(text.front())) text.remove_prefix(1);
  if (!text.empty() && pads(text.back())) text.remove_suffix(1);
  return text;
}

}  // namespace longleaf
