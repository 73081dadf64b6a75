#include "coordinator/text/jinja/value.h"

#include <algorithm>
#include <utility>

#include "coordinator/text/jinja/limits.h"
#include "coordinator/text/jinja/strings.h"

namespace longleaf::jinja {

struct Value::Collection {
  Values items;
  Values values;
  int depth;  // Bounds the recursion of printing, comparing and destroying.
};

Value Value::Undefined(std::string_view name) {
  constexpr size_t kLongestName = 80;
  const size_t size = name.size() - DropCharacters(name, kLongestName).size();
  return String(std::string(name.substr(0, size)), Kind::kUndefined);
}

Value Value::String(std::string text, Kind kind) {
  CheckTextSize(text.size());
  Budget::SpendOnText(text.size());
  return {kind, std::make_shared<const std::string>(std::move(text))};
}

Value Value::List(Values items, Kind kind) { return Collect(kind, std::move(items), {}); }

Value Value::Dict(Values distinct_keys, Values values) {
  return Collect(Kind::kDict, std::move(distinct_keys), std::move(values));
}

Value Value::Collect(Kind kind, Values items, Values values) {
  Budget::Spend(1 + items.size() + values.size());
  int depth = 1;
  for (const Values* members : {&items, &values}) {
    for (const Value& member : *members) {
      if (const auto* inner = std::get_if<Shared>(&member.data_)) {
        depth = std::max(depth, (*inner)->depth + 1);
      }
    }
  }
  if (depth > kMaxValueDepth) Fail("a value is nested more than ", kMaxValueDepth, " levels deep");
  return {kind, std::make_shared<const Collection>(
                    Collection{std::move(items), std::move(values), depth})};
}

std::string_view Value::type_name() const {
  static constexpr std::string_view kNames[] = {
      "undefined",   "none",       "a boolean", "an integer", "an integer past 63 bits",
      "a float",     "a string",   "a string",  "a list",     "a tuple",
      "a generator", "a dict",     "a loop",    "a method",   "a function",
      "a macro",     "a namespace"};
  static_assert(std::size(kNames) == static_cast<size_t>(Kind::kNamespace) + 1);
  return kNames[static_cast<size_t>(kind_)];
}

void Value::Mismatch(std::string_view wanted) const {
  if (is(Kind::kUndefined)) Fail("'", label(), "' is undefined");
  Fail("expected ", wanted, ", not ", type_name());
}

int64_t Value::integer() const {
  if (!is_int()) Mismatch("an integer");
  return std::get<int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) Mismatch("a number");
  return is_int() ? static_cast<double>(integer()) : std::get<double>(data_);
}

const std::string& Value::text() const {
  if (!is_string()) Mismatch("a string");
  return label();
}

const Values& Value::items() const {
  if (!std::holds_alternative<Shared>(data_)) Mismatch("a list");
  return std::get<Shared>(data_)->items;
}

const Values& Value::values() const {
  if (!is(Kind::kDict)) Mismatch("a dict");
  return std::get<Shared>(data_)->values;
}

Variables& Value::variables() const {
  if (!is(Kind::kNamespace)) Mismatch("a namespace");
  return *std::get<Variables*>(data_);
}

const Value* Value::Find(const Value& key) const {
  if (key.is_string()) return Find(key.text());
  const Values& keys = items();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (Equal(keys[i], key)) return &values()[i];
  }
  return nullptr;
}

const Value* Value::Find(std::string_view key) const {
  const Values& keys = items();
  for (size_t i = 0; i < keys.size(); ++i) {
    Budget::SpendOnText(key.size());
    if (keys[i].is_string() && keys[i].label() == key) return &values()[i];
  }
  return nullptr;
}

bool IsTrue(const Value& value) {
  if (value.is_number()) return value.number() != 0;
  if (value.is_string()) return !value.text().empty();
  if (value.is_list() || value.is(Kind::kDict)) return !value.items().empty();
  return !value.is(Kind::kUndefined) && !value.is(Kind::kNone);
}

namespace {

bool EqualText(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  Budget::SpendOnText(a.size());
  return a == b;
}

bool EqualDicts(const Value& a, const Value& b) {
  if (a.items().size() != b.items().size()) return false;
  for (size_t i = 0; i < a.items().size(); ++i) {
    const Value* other = b.Find(a.items()[i]);
    if (other == nullptr || !Equal(a.values()[i], *other)) return false;
  }
  return true;
}

}  // namespace

bool Equal(const Value& a, const Value& b) {
  Budget::Spend();
  if (a.is_int() && b.is_int()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.is_string() && b.is_string()) return EqualText(a.text(), b.text());
  if (a.kind() != b.kind()) return false;
  switch (a.kind()) {
    case Kind::kUndefined:
    case Kind::kNone:
      return true;
    case Kind::kHugeInt:
    case Kind::kFunction:
      return a.label() == b.label();
    case Kind::kDict:
      return EqualDicts(a, b);
    case Kind::kMacro:
      return a.macro() == b.macro();
    case Kind::kNamespace:
      return &a.variables() == &b.variables();
    default:
      return std::ranges::equal(a.items(), b.items(), Equal);
  }
}

bool Less(const Value& a, const Value& b) {
  Budget::Spend();
  if (a.is_int() && b.is_int()) return a.integer() < b.integer();
  if (a.is_string()) {
    Budget::SpendOnText(std::min(a.text().size(), b.text().size()));
    return a.text() < b.text();
  }
  if (a.is_list() && a.kind() == b.kind()) {
    const auto [left, right] = std::ranges::mismatch(a.items(), b.items(), Equal);
    return right != b.items().end() && (left == a.items().end() || Less(*left, *right));
  }
  return a.number() < b.number();
}

size_t Length(const Value& value) {
  if (value.is(Kind::kUndefined)) return 0;
  if (value.is_string()) return CountCharacters(value.text());
  if (!value.is_list() && !value.is(Kind::kDict)) value.Mismatch("something with a length");
  return value.items().size();
}

Value Iterate(const Value& value) {
  if (value.is_list() || value.is(Kind::kDict) || value.is(Kind::kGenerator)) return value;
  if (value.is(Kind::kUndefined)) return Value::List({});
  if (!value.is_string()) value.Mismatch("something to iterate over");
  Budget::Spend(2 * value.text().size());  // Each character takes a block of memory.
  Values characters;
  for (std::string_view rest = value.text(); !rest.empty();) {
    characters.push_back(Value::String(TakeCharacter(rest).bytes));
  }
  return Value::List(std::move(characters));
}

Value MakeDict(const Values& keys, const Values& values) {
  Values distinct;
  Values latest;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto same =
        std::ranges::find_if(distinct, [&](auto& key) { return Equal(key, keys[i]); });
    if (same != distinct.end()) {
      latest[same - distinct.begin()] = values[i];
    } else {
      distinct.push_back(keys[i]);
      latest.push_back(values[i]);
    }
  }
  return Value::Dict(std::move(distinct), std::move(latest));
}

Values Entries(const Value& dict) {
  Values entries;
  for (const Value& value : dict.values()) {
    entries.push_back(Value::List({dict.items()[entries.size()], value}, Kind::kTuple));
  }
  return entries;
}

}  // namespace longleaf::jinja
