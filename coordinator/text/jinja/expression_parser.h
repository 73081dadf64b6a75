// Jinja's expression grammar, by recursive descent over a template's tokens.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "coordinator/text/jinja/lexer.h"
#include "coordinator/text/jinja/syntax.h"

namespace longleaf::jinja {

// Throws Error, without a line: the place is line().
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  int line() const { return Peek().line; }

 protected:
  const Token& Peek(size_t ahead = 0) const;
  const Token& Take(Token::Type type, std::string_view wanted);
  bool At(std::string_view word, size_t ahead = 0) const;  // A name or a symbol.
  bool Skip(std::string_view word);
  void Expect(std::string_view word);
  [[noreturn]] void Unexpected(std::string_view wanted) const;

  Expression Constant(Value value) const;
  Expression Node(Expression::Type type, std::string_view name = {}) const;
  Expression Node(Expression::Type type, std::string_view name, Expression operand) const;
  static void Attach(Expression& node, Expression operand);

  // One expression, or several with commas. A loop's sequence leaves `if` to the loop.
  Expression ParseTuple(bool conditional = true);
  Expression ParseExpression();
  Expression ParseFilter(Expression input);

  int depth_ = 0;

 private:
  Expression ParseOr();
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseComparison();
  Expression ParseArithmetic(size_t level);
  Expression ParseUnary();
  Expression ParseFilters(Expression input);
  Expression ParseTest(Expression input);
  Expression ParsePostfix(Expression object);
  Expression ParseSubscript(Expression object);
  Expression ParsePrimary();
  Expression ParseNumber();
  Expression ParseCollection(Expression::Type type, std::string_view close);
  void ParseArguments(Expression& call);
  Expression Binary(Expression::Type type, std::string_view name, Expression left,
                    Expression right) const;

  std::vector<Token> tokens_;
  size_t next_ = 0;
};

}  // namespace longleaf::jinja
