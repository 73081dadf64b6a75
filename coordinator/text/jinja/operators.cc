#include "coordinator/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/limits.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/strings.h"

namespace longleaf::jinja {
namespace {

int64_t Narrow(__int128 wide) {
  if (wide < INT64_MIN || wide > INT64_MAX) Fail("an integer overflows 64 bits");
  return static_cast<int64_t>(wide);
}

int64_t Power(__int128 base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = Narrow(result * base);
    if (exponent > 1) base = Narrow(base * base);
  }
  return result;
}

__int128 CalculateIntegers(std::string_view op, __int128 a, __int128 b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "**") return Power(a, static_cast<int64_t>(b));
  if (b == 0) Fail("division by zero");
  const __int128 remainder = (a % b + b) % b;
  return op == "%" ? remainder : (a - remainder) / b;
}

double CalculateFloats(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "**") return std::pow(a, b);
  if (b == 0) Fail("division by zero");
  if (op == "/") return a / b;
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == "%" ? std::copysign(remainder, b) : std::round((a - remainder) / b);
}

Value AddStrings(const Value& a, const Value& b) {
  CheckTextSize(a.text().size() + b.text().size());
  if (a.kind() == b.kind()) return Value::String(Cat(a.text(), b.text()), a.kind());
  return Value::String(
      a.is(Kind::kMarkup) ? a.text() + EscapeHtml(b.text()) : EscapeHtml(a.text()) + b.text(),
      Kind::kMarkup);
}

void Extend(Values& items, const Values& more) {
  Budget::Spend(1 + more.size());
  items.insert(items.end(), more.begin(), more.end());
}

Value Repeat(const Value& sequence, int64_t count) {
  if (sequence.is_string()) {
    std::string text;
    for (int64_t i = 0; i < count; ++i) Append(text, sequence.text());
    return Value::String(std::move(text));
  }
  Values items;
  for (int64_t i = 0; i < count; ++i) Extend(items, sequence.items());
  return Value::List(std::move(items), sequence.kind());
}

Value Interpolate(std::string_view format, const Value& operand) {
  const Values values = operand.is(Kind::kTuple) ? operand.items() : Values{operand};
  std::string out;
  size_t used = 0;
  for (size_t at; (at = Find(format, "%")) != format.npos; format.remove_prefix(at + 2)) {
    Append(out, format.substr(0, at));
    const std::string_view code = format.substr(at + 1, 1);
    if (code == "%") {
      out += '%';
      continue;
    }
    if (code != "s" && code != "d") Fail("only %s, %d and %% are supported in a format");
    if (used == values.size()) Fail("too few values for the format");
    const Value& value = values[used++];
    Print(out, code == "d" ? Value::Int(value.integer()) : value);
  }
  if (used != values.size()) Fail("too many values for the format");
  Append(out, format);
  return Value::String(std::move(out));
}

bool Contains(const Value& container, const Value& item) {
  if (container.is_string()) return Find(container.text(), item.text()) != std::string::npos;
  if (container.is(Kind::kDict)) return container.Find(item) != nullptr;
  const Value all = Iterate(container);
  return std::ranges::any_of(all.items(), [&](const Value& each) { return Equal(each, item); });
}

Value LoopAttribute(const Value& loop, std::string_view name) {
  const Values& items = loop.items()[0].items();
  const int64_t index = loop.items()[1].integer();
  const int64_t length = std::ssize(items);
  if (name == "index0") return Value::Int(index);
  if (name == "index") return Value::Int(index + 1);
  if (name == "first") return Value::Bool(index == 0);
  if (name == "last") return Value::Bool(index + 1 == length);
  if (name == "length") return Value::Int(length);
  if (name == "revindex") return Value::Int(length - index);
  if (name == "revindex0") return Value::Int(length - index - 1);
  if (name == "depth") return Value::Int(1);
  if (name == "depth0") return Value::Int(0);
  if (name == "previtem" && index > 0) return items[index - 1];
  if (name == "nextitem" && index + 1 < length) return items[index + 1];
  return Value::Undefined(name);
}

}  // namespace

Value Calculate(std::string_view op, const Value& a, const Value& b) {
  if (op == "~") {
    std::string text = ToString(a);
    Print(text, b);
    return Value::String(std::move(text));
  }
  if (a.is_int() && b.is_int() && op != "/" && (op != "**" || b.integer() >= 0)) {
    return Value::Int(Narrow(CalculateIntegers(op, a.integer(), b.integer())));
  }
  if (a.is_number() && b.is_number()) {
    return Value::Float(CalculateFloats(op, a.number(), b.number()));
  }
  if (op == "+" && a.is_string() && b.is_string()) return AddStrings(a, b);
  if (op == "+" && a.is_list() && a.kind() == b.kind()) {
    Values items = a.items();
    Extend(items, b.items());
    return Value::List(std::move(items), a.kind());
  }
  if (op == "*" && (a.is_string() || a.is_list())) return Repeat(a, b.integer());
  if (op == "*" && (b.is_string() || b.is_list())) return Repeat(b, a.integer());
  if (op == "%" && a.is_string()) return Interpolate(a.text(), b);
  for (const Value* operand : {&a, &b}) {
    if (operand->is(Kind::kUndefined)) operand->Mismatch("an operand");
  }
  Fail("cannot apply ", op, " to ", a.type_name(), " and ", b.type_name());
}

bool Compare(std::string_view op, const Value& a, const Value& b) {
  if (op == "==") return Equal(a, b);
  if (op == "!=") return !Equal(a, b);
  if (op == "in") return Contains(b, a);
  if (op == "not in") return !Contains(b, a);
  return (op[0] == '<' ? Less(a, b) : Less(b, a)) || (op.ends_with('=') && Equal(a, b));
}

Value GetAttribute(const Value& object, std::string_view name) {
  if (object.is(Kind::kUndefined)) object.Mismatch("an object");
  if (HasMethod(object, name)) return Value::List({object, Value::String(name)}, Kind::kMethod);
  if (object.is(Kind::kLoop)) return LoopAttribute(object, name);
  if (object.is(Kind::kDict)) {
    if (const Value* found = object.Find(name)) return *found;
  } else if (object.is(Kind::kNamespace)) {
    Budget::SpendOnText(name.size());
    const auto found = object.variables().find(name);
    if (found != object.variables().end()) return found->second;
  }
  return Value::Undefined(name);
}

Value GetItem(const Value& object, const Value& key) {
  if (object.is(Kind::kUndefined)) object.Mismatch("an object");
  if (object.is(Kind::kDict)) {
    if (const Value* found = object.Find(key)) return *found;
  } else if (key.is_int() && (object.is_list() || object.is_string())) {
    const auto length = static_cast<int64_t>(Length(object));
    const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
    if (index >= 0 && index < length) {
      if (object.is_list()) return object.items()[index];
      std::string_view rest = DropCharacters(object.text(), index);
      return Value::String(TakeCharacter(rest).bytes);
    }
  }
  if (key.is_string()) return GetAttribute(object, key.text());
  return Value::Undefined(key.is_int() ? Cat("item ", key.integer()) : "item");
}

Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_list() && !object.is_string()) object.Mismatch("a list or a string to slice");
  const auto length = static_cast<int64_t>(Length(object));
  const int64_t stride =
      step.is(Kind::kNone) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) Fail("a slice's step cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + length;
  const auto resolve = [&](const Value& bound, int64_t absent) {
    if (bound.is(Kind::kNone)) return absent;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), low, high);
  };
  const int64_t first = resolve(start, stride > 0 ? low : high);
  const int64_t end = resolve(stop, stride > 0 ? high : low);

  if (object.is_string() && stride == 1) {
    std::string_view text = DropCharacters(object.text(), first);
    text.remove_suffix(DropCharacters(text, std::max<int64_t>(end - first, 0)).size());
    return Value::String(text);
  }
  const Value all = Iterate(object);
  Values items;
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) {
    items.push_back(all.items()[i]);
  }
  const Value list = Value::List(std::move(items), all.kind());
  return object.is_string() ? Join(list, "") : list;
}

}  // namespace longleaf::jinja
