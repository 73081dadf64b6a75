// The values that templates compute with, which behave as Python's do.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace longleaf::jinja {

class Value;
using Values = std::vector<Value>;
using Variables = std::map<std::string, Value, std::less<>>;

enum class Kind : uint8_t {
  kUndefined,  // Holds the name that was missing.
  kNone,
  kBool,
  kInt,
  kHugeInt,  // From JSON, past 63 bits. Holds its digits, and can only be printed.
  kFloat,
  kString,
  kMarkup,  // A string marked `safe`, which escapes the strings added to it.
  kList,
  kTuple,
  kGenerator,  // What `map` and `select` give: always true, and without a length.
  kDict,
  kLoop,       // Holds the loop's list and an index.
  kMethod,     // Holds an object and a name.
  kFunction,   // Holds the name of a global function.
  kMacro,      // Holds an index into the evaluator's macros.
  kNamespace,  // Points to variables that the evaluator owns, so that cycles cannot leak.
};

// Immutable, apart from a namespace's variables, and cheap to copy. An accessor fails with an Error
// if the value is of another kind.
class Value {
 public:
  // None. Not `= default`: GCC 12 miscompiles the constexpr form in `const Value v = c ? a : b`.
  Value() {}

  static Value Undefined(std::string_view name);
  static Value Bool(bool value) { return {Kind::kBool, int64_t{value}}; }
  static Value Int(int64_t value) { return {Kind::kInt, value}; }
  static Value Float(double value) { return {Kind::kFloat, value}; }
  static Value String(std::string text, Kind kind = Kind::kString);
  static Value String(std::string_view text) { return String(std::string(text)); }
  static Value List(Values items, Kind kind = Kind::kList);
  static Value Dict(Values distinct_keys, Values values);
  static Value Macro(size_t index) { return {Kind::kMacro, static_cast<int64_t>(index)}; }
  static Value Namespace(Variables* variables) { return {Kind::kNamespace, variables}; }

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_int() const { return is(Kind::kInt) || is(Kind::kBool); }
  bool is_number() const { return is_int() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString) || is(Kind::kMarkup); }
  bool is_list() const { return is(Kind::kList) || is(Kind::kTuple); }
  std::string_view type_name() const;

  int64_t integer() const;
  double number() const;
  const std::string& text() const;
  const Values& items() const;   // Of a dict, the keys.
  const Values& values() const;  // Of a dict.
  size_t macro() const { return std::get<int64_t>(data_); }
  Variables& variables() const;

  // The text of any kind that holds some, such as an undefined value's name.
  const std::string& label() const { return *std::get<Text>(data_); }

  // A dict's value for `key`, or null.
  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const;

  // Fails with "expected <wanted>", naming what this is instead.
  [[noreturn]] void Mismatch(std::string_view wanted) const;

 private:
  struct Collection;
  using Text = std::shared_ptr<const std::string>;
  using Shared = std::shared_ptr<const Collection>;
  using Data = std::variant<int64_t, double, Text, Shared, Variables*>;

  Value(Kind kind, Data data) : kind_(kind), data_(std::move(data)) {}
  static Value Collect(Kind kind, Values items, Values values);

  Kind kind_ = Kind::kNone;
  Data data_;
};

bool IsTrue(const Value& value);
bool Equal(const Value& a, const Value& b);
bool Less(const Value& a, const Value& b);
size_t Length(const Value& value);

// What a `for` over the value visits, as a value with items().
Value Iterate(const Value& value);

// A later value for the same key replaces the earlier one.
Value MakeDict(const Values& keys, const Values& values);

// A dict's (key, value) tuples.
Values Entries(const Value& dict);

}  // namespace longleaf::jinja
