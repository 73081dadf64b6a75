// A parsed template.
#pragma once

#include <string>
#include <vector>

#include "coordinator/text/jinja/value.h"

namespace longleaf::jinja {

struct Expression {
  enum class Type {
    kConstant,
    kVariable,     // name
    kList,         // [operands]
    kTuple,        // (operands)
    kDict,         // Keys and values alternate in the operands.
    kAttribute,    // operand.name
    kItem,         // object[key]
    kSlice,        // object[start:stop:step]
    kCall,         // callee(arguments)
    kFilter,       // input | name(arguments)
    kTest,         // input is name(arguments)
    kKeyword,      // name=operand, as an argument or a macro's parameter.
    kNot,          //
    kAnd,          //
    kOr,           //
    kSign,         // `name` is - or +.
    kArithmetic,   // `name` is the operator.
    kComparison,   // A first operand, then a kKeyword for each operator and operand of the chain.
    kConditional,  // value if condition else other
    kCaptured,     // The text of the block that a filter applies to.
  };

  Type type = Type::kConstant;
  int line = 0;
  int height = 1;
  std::string name;
  Value constant;
  std::vector<Expression> operands;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Type {
    kOutput,  // expressions: the value. blocks: for `filter` and `generation`, the text to capture.
    kSet,     // expressions: target, value. blocks: the text to capture, if any.
    kIf,      // A block for each condition, and perhaps one more for `else`.
    kFor,     // expressions: target, sequence, perhaps a condition. blocks: body, perhaps `else`.
    kMacro,   // expressions: a variable, then a kKeyword for each parameter. blocks: the body.
    kBreak,
    kContinue,
  };

  Type type;
  int line;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace longleaf::jinja
