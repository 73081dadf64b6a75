// Values as text, byte for byte as Python writes them.
#pragma once

#include <optional>
#include <string>

#include "coordinator/text/jinja/value.h"

namespace longleaf::jinja {

// Python's str(). What Python prints with an address, such as a generator, is an error.
void Print(std::string& out, const Value& value);
std::string ToString(const Value& value);

// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string ToJson(const Value& value, const JsonStyle& style);

}  // namespace longleaf::jinja
