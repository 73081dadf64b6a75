#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "coordinator/text/scanning.h"
#include "coordinator/text/schema_view.h"
#include "coordinator/text/tool_format.h"

namespace longleaf {

// Turns one call's arguments from XML into a JSON object. XML does not tell 5 from "5", so the
// tool's schema decides. A parameter that can only be a string streams; any other comes whole.
class XmlArguments {
 public:
  // The format and the schema outlive it. With `held`, a grammar has held the text to the schema.
  XmlArguments(const ToolFormat& format, const Json& schema, bool held);

  // Appends to `json`. It is done at the end of the format's `call_close`.
  Scan Put(char byte, std::string& json);

 private:
  enum class State : uint8_t { kStartTag, kValue, kEndTag };

  Scan PutStartTag(char byte, std::string& json);
  void StartValue(const std::string& key, std::string& json);
  Scan PutValue(char byte, std::string& json);
  void StreamString(std::string& json);

  // Each gives JSON.
  std::string ReadElements(std::string_view& text, const SchemaView& schema) const;
  std::string ReadScalar(std::string_view text, const SchemaView& schema) const;
  std::string_view Unpad(std::string_view text, const SchemaView& schema) const;

  const bool nested_;
  const std::string_view start_tag_;  // Up to the key.
  const std::string_view end_tag_;    // Up to the key, if it has one.
  const std::string_view call_close_;
  const SchemaView parameters_;
  const bool held_;

  State state_ = State::kStartTag;
  std::set<std::string> keys_;
  std::string text_;  // Of the present tag or value.

  // Of the present value.
  std::optional<SchemaView> schema_;
  bool repeated_ = false;
  bool streams_ = false;
  size_t streamed_ = 0;
  int depth_ = 0;
  std::optional<JsonScanner> json_;
};

}  // namespace longleaf
