#include "coordinator/text/jinja/evaluator.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <span>
#include <utility>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/limits.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/print.h"

namespace longleaf::jinja {
namespace {

// The template, each turn of a loop, each macro call and each captured block has its own.
struct Scope : std::enable_shared_from_this<Scope> {
  Scope* parent = nullptr;  // Lower on the stack, so it outlives this one.
  Variables variables;

  std::shared_ptr<Scope> Child() {
    auto child = std::make_shared<Scope>();
    child->parent = this;
    return child;
  }

  Value Get(const std::string& name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent) {
      Budget::SpendOnText(name.size());
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return found->second;
    }
    if (name == "namespace" || HasFunction(name)) return Value::String(name, Kind::kFunction);
    return Value::Undefined(name);
  }
};

void Store(Variables& variables, const std::string& name, Value value) {
  Budget::Spend(3 + name.size() / kBytesPerStep);  // The memory of a map's node.
  variables[name] = std::move(value);
}

class Evaluator {
 public:
  std::string Capture(const Block& block, Scope& scope) {
    std::string out;
    Run(block, scope, out);
    return out;
  }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  struct Macro {
    const Statement* definition;
    std::weak_ptr<Scope> scope;  // A namespace can carry a macro out of its scope.
  };

  // Charges one node of the tree, and gives its line to the errors that have none.
  template <class Action>
  auto Visit(int line, Action action) {
    try {
      const Nesting nesting(depth_, kMaxEvaluationDepth);
      Budget::Spend();
      return action();
    } catch (Error& error) {
      if (error.line == 0) error.line = line;
      throw;
    }
  }

  Flow Run(const Block& block, Scope& scope, std::string& out) {
    for (const Statement& statement : block) {
      const Flow flow = Visit(statement.line, [&] { return Execute(statement, scope, out); });
      if (flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow Execute(const Statement& statement, Scope& scope, std::string& out) {
    switch (statement.type) {
      case Statement::Type::kOutput:
        Print(out, ValueOf(statement, scope));
        break;
      case Statement::Type::kSet:
        Assign(statement.expressions[0], ValueOf(statement, scope), scope);
        break;
      case Statement::Type::kMacro:
        Assign(statement.expressions[0], Value::Macro(macros_.size()), scope);
        macros_.push_back({&statement, scope.weak_from_this()});
        break;
      case Statement::Type::kIf:
        return RunIf(statement, scope, out);
      case Statement::Type::kFor:
        return RunFor(statement, scope, out);
      case Statement::Type::kBreak:
        return Flow::kBreak;
      case Statement::Type::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Value ValueOf(const Statement& statement, Scope& scope) {
    if (!statement.blocks.empty()) {
      captured_ = Value::String(Capture(statement.blocks[0], *scope.Child()));
    }
    return Evaluate(statement.expressions.back(), scope);
  }

  Flow RunIf(const Statement& statement, Scope& scope, std::string& out) {
    for (size_t i = 0; i < statement.blocks.size(); ++i) {
      if (i == statement.expressions.size() || IsTrue(Evaluate(statement.expressions[i], scope))) {
        return Run(statement.blocks[i], scope, out);
      }
    }
    return Flow::kNext;
  }

  Value LoopItems(const Statement& loop, Scope& scope) {
    const Value all = Iterate(Evaluate(loop.expressions[1], scope));
    if (loop.expressions.size() == 2) return all;
    const std::shared_ptr<Scope> inner = scope.Child();
    Values kept;
    for (const Value& item : all.items()) {
      Assign(loop.expressions[0], item, *inner);
      if (IsTrue(Evaluate(loop.expressions[2], *inner))) kept.push_back(item);
    }
    return Value::List(std::move(kept));
  }

  Flow RunFor(const Statement& loop, Scope& scope, std::string& out) {
    const Value all = LoopItems(loop, scope);
    bool finished_a_turn = false;  // Jinja runs `else` also if every turn was cut short.
    for (int64_t i = 0; i < std::ssize(all.items()); ++i) {
      const std::shared_ptr<Scope> inner = scope.Child();
      Assign(loop.expressions[0], all.items()[i], *inner);
      inner->variables["loop"] = Value::List({all, Value::Int(i)}, Kind::kLoop);
      const Flow flow = Run(loop.blocks[0], *inner, out);
      if (flow == Flow::kBreak) break;
      finished_a_turn |= flow == Flow::kNext;
    }
    if (finished_a_turn || loop.blocks.size() == 1) return Flow::kNext;
    return Run(loop.blocks[1], *scope.Child(), out);
  }

  static void Assign(const Expression& target, Value value, Scope& scope) {
    if (target.type == Expression::Type::kVariable) {
      Store(scope.variables, target.name, std::move(value));
    } else if (target.type == Expression::Type::kAttribute) {
      Store(scope.Get(target.operands[0].name).variables(), target.name, std::move(value));
    } else {
      const Value all = Iterate(value);
      if (all.items().size() != target.operands.size()) {
        Fail("cannot unpack ", all.items().size(), " values into ", target.operands.size());
      }
      for (size_t i = 0; i < target.operands.size(); ++i) {
        Assign(target.operands[i], all.items()[i], scope);
      }
    }
  }

  Value Evaluate(const Expression& expression, Scope& scope) {
    return Visit(expression.line, [&] { return Compute(expression, scope); });
  }

  Value Compute(const Expression& expression, Scope& scope) {
    using enum Expression::Type;
    const auto operand = [&](size_t i) { return Evaluate(expression.operands[i], scope); };
    switch (expression.type) {
      case kConstant:
        return expression.constant;
      case kCaptured:
        return captured_;
      case kVariable:
        return scope.Get(expression.name);
      case kKeyword:
        return operand(0);
      case kAttribute:
        return GetAttribute(operand(0), expression.name);
      case kNot:
        return Value::Bool(!IsTrue(operand(0)));
      case kAnd:
      case kOr: {
        const Value left = operand(0);
        return IsTrue(left) == (expression.type == kOr) ? left : operand(1);
      }
      case kConditional:
        return operand(IsTrue(operand(1)) ? 0 : 2);
      case kComparison:
        return Value::Bool(Holds(expression, scope));
      case kCall:
      case kFilter:
      case kTest:
        return Apply(expression, scope);
      default: {
        Values operands;
        operands.reserve(expression.operands.size());
        for (size_t i = 0; i < expression.operands.size(); ++i) operands.push_back(operand(i));
        return Combine(expression, std::move(operands));
      }
    }
  }

  // The expressions that need all of their operands and nothing else.
  static Value Combine(const Expression& expression, Values operands) {
    using enum Expression::Type;
    switch (expression.type) {
      case kArithmetic:
        return Calculate(expression.name, operands[0], operands[1]);
      case kSign:
        if (!operands[0].is_number()) operands[0].Mismatch("a number");
        return Calculate("*", operands[0], Value::Int(expression.name == "-" ? -1 : 1));
      case kItem:
        return GetItem(operands[0], operands[1]);
      case kSlice:
        return Slice(operands[0], operands[1], operands[2], operands[3]);
      case kDict: {
        Values columns[2];
        for (size_t i = 0; i < operands.size(); ++i) columns[i % 2].push_back(operands[i]);
        return MakeDict(columns[0], columns[1]);
      }
      default:
        return Value::List(std::move(operands),
                           expression.type == kList ? Kind::kList : Kind::kTuple);
    }
  }

  bool Holds(const Expression& chain, Scope& scope) {
    Value left = Evaluate(chain.operands[0], scope);
    for (const Expression& link : std::span(chain.operands).subspan(1)) {
      Value right = Evaluate(link.operands[0], scope);
      if (!Compare(link.name, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value Apply(const Expression& call, Scope& scope) {
    const Value subject = Evaluate(call.operands[0], scope);
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      if (argument.type == Expression::Type::kKeyword) {
        arguments.named.emplace_back(argument.name, Evaluate(argument, scope));
      } else {
        arguments.positional.push_back(Evaluate(argument, scope));
      }
    }
    if (call.type == Expression::Type::kFilter) return ApplyFilter(call.name, subject, arguments);
    if (call.type == Expression::Type::kCall) return Call(subject, arguments);
    return Value::Bool(ApplyTest(call.name, subject, arguments));
  }

  Value Call(const Value& callee, const Arguments& arguments) {
    switch (callee.kind()) {
      case Kind::kMethod:
        return CallMethod(callee.items()[0], callee.items()[1].text(), arguments);
      case Kind::kMacro:
        return CallMacro(macros_[callee.macro()], arguments);
      case Kind::kFunction:
        if (callee.label() == "namespace") return MakeNamespace(arguments);
        return CallFunction(callee.label(), arguments);
      case Kind::kUndefined:
        Fail("unsupported function or method '", callee.label(), "'");
      default:
        callee.Mismatch("something to call");
    }
  }

  Value MakeNamespace(const Arguments& arguments) {
    Variables& variables = namespaces_.emplace_back();
    for (const Value& entry : Entries(CallFunction("dict", arguments))) {
      Store(variables, entry.items()[0].text(), entry.items()[1]);
    }
    return Value::Namespace(&variables);
  }

  Value CallMacro(const Macro& macro, const Arguments& arguments) {
    const std::string& name = macro.definition->expressions[0].name;
    const auto parameters = std::span(macro.definition->expressions).subspan(1);
    const std::shared_ptr<Scope> outer = macro.scope.lock();
    if (outer == nullptr) Fail("macro '", name, "' is called outside the block that defines it");
    if (arguments.positional.size() > parameters.size()) {
      Fail("too many arguments for '", name, "'");
    }

    const std::shared_ptr<Scope> inner = outer->Child();
    for (size_t i = 0; i < arguments.positional.size(); ++i) {
      Store(inner->variables, parameters[i].name, arguments.positional[i]);
    }
    const auto unbound = parameters.subspan(arguments.positional.size());
    for (const auto& [keyword, value] : arguments.named) {
      Budget::Spend(unbound.size());
      const auto parameter = std::ranges::find(unbound, keyword, &Expression::name);
      if (parameter == unbound.end()) Fail("unexpected argument '", keyword, "' for '", name, "'");
      Store(inner->variables, parameter->name, value);
    }
    for (const Expression& parameter : unbound) {
      if (inner->variables.contains(parameter.name)) continue;
      Store(inner->variables, parameter.name, Evaluate(parameter, *inner));
    }
    return Value::String(Capture(macro.definition->blocks[0], *inner));
  }

  std::deque<Variables> namespaces_;
  std::deque<Macro> macros_;
  Value captured_;  // Read first thing by the expression that it is for, so one is enough.
  int depth_ = 0;
};

}  // namespace

std::string Evaluate(const Block& program, Variables variables) {
  const auto scope = std::make_shared<Scope>();
  scope->variables = std::move(variables);
  return Evaluator().Capture(program, *scope);
}

}  // namespace longleaf::jinja
