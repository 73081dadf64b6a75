#include "coordinator/text/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "coordinator/text/jinja/limits.h"

namespace longleaf::jinja {
namespace {

using Type = Expression::Type;

// From the loosest to the tightest.
constexpr std::array<std::string_view, 4> kArithmetic[] = {
    {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
constexpr std::string_view kComparisons[] = {"==", "!=", "<", "<=", ">", ">=", "in"};

}  // namespace

const Token& ExpressionParser::Peek(size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::Take(Token::Type type, std::string_view wanted) {
  if (Peek().type != type) Unexpected(wanted);
  return tokens_[next_++];
}

bool ExpressionParser::At(std::string_view word, size_t ahead) const {
  const Token& token = Peek(ahead);
  return (token.type == Token::Type::kName || token.type == Token::Type::kSymbol) &&
         token.text == word;
}

bool ExpressionParser::Skip(std::string_view word) {
  if (!At(word)) return false;
  ++next_;
  return true;
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Skip(word)) Unexpected(Cat("'", word, "'"));
}

void ExpressionParser::Unexpected(std::string_view wanted) const {
  const bool string = Peek().type == Token::Type::kString;
  Fail("expected ", wanted, ", not ", string ? "a string" : Cat("'", Peek().text, "'"));
}

Expression ExpressionParser::Constant(Value value) const {
  return {.line = line(), .constant = std::move(value)};
}

Expression ExpressionParser::Node(Type type, std::string_view name) const {
  return {.type = type, .line = tokens_[next_ - 1].line, .name = std::string(name)};
}

Expression ExpressionParser::Node(Type type, std::string_view name, Expression operand) const {
  Expression node = Node(type, name);
  Attach(node, std::move(operand));
  return node;
}

Expression ExpressionParser::Binary(Type type, std::string_view name, Expression left,
                                    Expression right) const {
  Expression node = Node(type, name, std::move(left));
  Attach(node, std::move(right));
  return node;
}

void ExpressionParser::Attach(Expression& node, Expression operand) {
  // A chain such as a + b + c grows the tree without making the parser recurse.
  node.height = std::max(node.height, operand.height + 1);
  if (node.height > kMaxEvaluationDepth) {
    Fail("an expression is nested more than ", kMaxEvaluationDepth, " levels deep");
  }
  node.operands.push_back(std::move(operand));
}

Expression ExpressionParser::ParseTuple(bool conditional) {
  Expression first = conditional ? ParseExpression() : ParseOr();
  if (!At(",")) return first;
  Expression tuple = Node(Type::kTuple, {}, std::move(first));
  while (Skip(",") && !At(")") && Peek().type != Token::Type::kClose) {
    Attach(tuple, conditional ? ParseExpression() : ParseOr());
  }
  return tuple;
}

Expression ExpressionParser::ParseExpression() {
  const Nesting nesting(depth_, kMaxSyntaxDepth);
  Expression value = ParseOr();
  while (Skip("if")) {
    value = Binary(Type::kConditional, {}, std::move(value), ParseOr());
    Attach(value, Skip("else") ? ParseExpression() : Constant(Value::Undefined("else")));
  }
  return value;
}

Expression ExpressionParser::ParseOr() {
  Expression left = ParseAnd();
  while (Skip("or")) left = Binary(Type::kOr, {}, std::move(left), ParseAnd());
  return left;
}

Expression ExpressionParser::ParseAnd() {
  Expression left = ParseNot();
  while (Skip("and")) left = Binary(Type::kAnd, {}, std::move(left), ParseNot());
  return left;
}

Expression ExpressionParser::ParseNot() {
  if (!Skip("not")) return ParseComparison();
  const Nesting nesting(depth_, kMaxSyntaxDepth);
  return Node(Type::kNot, {}, ParseNot());
}

Expression ExpressionParser::ParseComparison() {
  Expression chain = Node(Type::kComparison, {}, ParseArithmetic(0));
  while (true) {
    const bool negated = At("not") && At("in", 1) && Skip("not");
    const auto* op = std::ranges::find_if(kComparisons, [&](auto word) { return Skip(word); });
    if (op == std::end(kComparisons)) break;
    Attach(chain, Node(Type::kKeyword, negated ? "not in" : *op, ParseArithmetic(0)));
  }
  return std::move(chain.operands.size() == 1 ? chain.operands[0] : chain);
}

Expression ExpressionParser::ParseArithmetic(size_t level) {
  if (level == std::size(kArithmetic)) return ParseFilters(ParseUnary());
  Expression left = ParseArithmetic(level + 1);
  while (true) {
    const auto* op =
        std::ranges::find_if(kArithmetic[level], [&](auto word) { return Skip(word); });
    if (op == kArithmetic[level].end()) return left;
    left = Binary(Type::kArithmetic, *op, std::move(left), ParseArithmetic(level + 1));
  }
}

Expression ExpressionParser::ParseUnary() {
  const bool negative = Skip("-");
  if (!negative && !Skip("+")) return ParsePostfix(ParsePrimary());
  const Nesting nesting(depth_, kMaxSyntaxDepth);
  return Node(Type::kSign, negative ? "-" : "+", ParseUnary());
}

Expression ExpressionParser::ParseFilters(Expression input) {
  while (At("|") || At("is")) {
    input = Skip("|") ? ParseFilter(std::move(input)) : ParseTest(std::move(input));
  }
  return input;
}

Expression ExpressionParser::ParseFilter(Expression input) {
  const std::string& name = Take(Token::Type::kName, "a filter").text;
  Expression filter = Node(Type::kFilter, name, std::move(input));
  if (Skip("(")) ParseArguments(filter);
  return filter;
}

Expression ExpressionParser::ParseTest(Expression input) {
  Expect("is");
  const bool negated = Skip("not");
  const std::string& name = Take(Token::Type::kName, "a test").text;
  Expression test = Node(Type::kTest, name, std::move(input));
  const bool operator_next = Peek().type == Token::Type::kSymbol && !At("[") && !At("{");
  if (Skip("(")) {
    ParseArguments(test);
  } else if (!operator_next && Peek().type != Token::Type::kClose && !At("and") && !At("or") &&
             !At("else")) {
    Attach(test, ParsePostfix(ParsePrimary()));
  }
  if (negated) return Node(Type::kNot, {}, std::move(test));
  return test;
}

Expression ExpressionParser::ParsePostfix(Expression object) {
  while (true) {
    if (Skip("[")) {
      object = ParseSubscript(std::move(object));
    } else if (Skip("(")) {
      object = Node(Type::kCall, {}, std::move(object));
      ParseArguments(object);
    } else if (!Skip(".")) {
      return object;
    } else if (Peek().type == Token::Type::kInt) {
      object = Binary(Type::kItem, {}, std::move(object), ParseNumber());
    } else {
      const std::string& name = Take(Token::Type::kName, "an attribute").text;
      object = Node(Type::kAttribute, name, std::move(object));
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression object) {
  Expression node = Node(Type::kItem, {}, std::move(object));
  Attach(node, At(":") ? Constant({}) : ParseExpression());
  if (At(":")) {
    node.type = Type::kSlice;
    for (int bound = 0; bound < 2; ++bound) {
      Attach(node, Skip(":") && !At(":") && !At("]") ? ParseExpression() : Constant({}));
    }
  }
  Expect("]");
  return node;
}

void ExpressionParser::ParseArguments(Expression& call) {
  while (!Skip(")")) {
    if (At("*") || At("**")) Fail("unsupported unpacking of arguments with '", Peek().text, "'");
    if (At("=", 1)) {
      const std::string& name = Take(Token::Type::kName, "an argument's name").text;
      Expect("=");
      Attach(call, Node(Type::kKeyword, name, ParseExpression()));
    } else {
      Attach(call, ParseExpression());
    }
    if (!At(")")) Expect(",");
  }
}

Expression ExpressionParser::ParsePrimary() {
  if (Skip("true") || Skip("True")) return Constant(Value::Bool(true));
  if (Skip("false") || Skip("False")) return Constant(Value::Bool(false));
  if (Skip("none") || Skip("None")) return Constant({});
  if (Skip("[")) return ParseCollection(Type::kList, "]");
  if (Skip("{")) return ParseCollection(Type::kDict, "}");
  if (Skip("(")) {
    Expression inner = At(")") ? Node(Type::kTuple) : ParseTuple();
    Expect(")");
    return inner;
  }
  if (Peek().type == Token::Type::kInt || Peek().type == Token::Type::kFloat) return ParseNumber();
  if (Peek().type != Token::Type::kString) {
    return Node(Type::kVariable, Take(Token::Type::kName, "an expression").text);
  }
  std::string text;
  while (Peek().type == Token::Type::kString) text += tokens_[next_++].text;
  return Constant(Value::String(std::move(text)));
}

Expression ExpressionParser::ParseNumber() {
  const Token& token = tokens_[next_++];
  if (int64_t value = 0; absl::SimpleAtoi(token.text, &value)) return Constant(Value::Int(value));
  double value = 0;
  if (token.type == Token::Type::kInt || !absl::SimpleAtod(token.text, &value)) {
    Fail("a number overflows 64 bits");
  }
  return Constant(Value::Float(value));
}

Expression ExpressionParser::ParseCollection(Type type, std::string_view close) {
  Expression collection = Node(type);
  while (!Skip(close)) {
    Attach(collection, ParseExpression());
    if (type == Type::kDict) {
      Expect(":");
      Attach(collection, ParseExpression());
    }
    if (!At(close)) Expect(",");
  }
  return collection;
}

}  // namespace longleaf::jinja
