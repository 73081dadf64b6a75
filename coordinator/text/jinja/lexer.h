// Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks in force.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace longleaf::jinja {

struct Token {
  enum class Type {
    kText,
    kOpenOutput,  // {{
    kOpenBlock,   // {%
    kClose,       // }} or %}
    kName,
    kString,  // With its escapes resolved.
    kInt,
    kFloat,
    kSymbol,
    kEnd,
  };

  Type type;
  std::string text;
  int line;
};

// The last token is kEnd. Throws Error.
std::vector<Token> Lex(std::string_view source);

}  // namespace longleaf::jinja
