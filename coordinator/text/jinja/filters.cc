// Jinja's filters, with transformers' own `tojson`.
#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/limits.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/strings.h"

namespace longleaf::jinja {
namespace {

Value AsString(const Value& input) {
  return input.is_string() ? input : Value::String(ToString(input));
}

Values ItemsOf(const Value& input) {
  Values items = Iterate(input).items();
  Budget::Spend(items.size());
  return items;
}

// Follows a path such as "function.name" or "calls.0". None is the item itself.
Value Pick(Value item, const Value& path) {
  if (path.is(Kind::kNone)) return item;
  if (!path.is_string()) return GetItem(item, path);
  for (const std::string_view part : Split(path.text(), ".")) {
    uint32_t index = 0;
    const bool numeric = absl::SimpleAtoi(AbslView(part), &index);
    item = GetItem(item, numeric ? Value::Int(index) : Value::String(part));
  }
  return item;
}

Value KeyOf(const Value& item, const Value& case_sensitive, const Value& path) {
  const Value key = Pick(item, path);
  if (!key.is_string() || IsTrue(case_sensitive)) return key;
  return Value::String(ChangeCase(key.text(), Case::kLower));
}

Value SortBy(const Values& items, bool reverse, const Value& case_sensitive, const Value& path) {
  Values keys;
  std::vector<size_t> order;
  for (const Value& item : items) {
    order.push_back(keys.size());
    // In a list, equal keys need not be of a type that has an order.
    keys.push_back(Value::List({KeyOf(item, case_sensitive, path)}));
  }
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    return reverse ? Less(keys[b], keys[a]) : Less(keys[a], keys[b]);
  });
  Values sorted;
  for (const size_t index : order) sorted.push_back(items[index]);
  return Value::List(std::move(sorted));
}

Value Sort(const Value& input, const Arguments& arguments) {
  const Values given = arguments.Bind({{"reverse"}, {"case_sensitive"}, {"attribute"}});
  return SortBy(ItemsOf(input), IsTrue(given[0]), given[1], given[2]);
}

Value DictSort(const Value& input, const Arguments& arguments) {
  const Values given = arguments.Bind({{"case_sensitive"}, {"by"}, {"reverse"}});
  const bool by_value = ToString(given[1]) == "value";
  return SortBy(Entries(input), IsTrue(given[2]), given[0], Value::Int(by_value ? 1 : 0));
}

template <bool kLargest>
Value Extreme(const Value& input, const Arguments& arguments) {
  const Values given = arguments.Bind({{"case_sensitive"}, {"attribute"}});
  return GetItem(SortBy(ItemsOf(input), kLargest, given[0], given[1]), Value::Int(0));
}

Value Unique(const Value& input, const Arguments& arguments) {
  const Values given = arguments.Bind({{"case_sensitive"}, {"attribute"}});
  Values seen;
  Values kept;
  for (const Value& item : ItemsOf(input)) {
    Value key = KeyOf(item, given[0], given[1]);
    if (std::ranges::any_of(seen, [&](const Value& old) { return Equal(old, key); })) continue;
    seen.push_back(std::move(key));
    kept.push_back(item);
  }
  return Value::List(std::move(kept), Kind::kGenerator);
}

Value TakeFirst(Arguments& arguments, std::string_view name) {
  if (arguments.positional.empty()) Fail("missing argument '", name, "'");
  Value first = arguments.positional.front();
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

template <bool kKeep, bool kByAttribute>
Value Select(const Value& input, const Arguments& arguments) {
  Arguments rest = arguments;
  Value path;
  Value test;
  if (kByAttribute) path = TakeFirst(rest, "attribute");
  if (!rest.positional.empty()) test = TakeFirst(rest, "test");
  Values kept;
  for (const Value& item : IsTrue(input) ? ItemsOf(input) : Values()) {
    const Value subject = Pick(item, path);
    const bool passes = IsTrue(test) ? ApplyTest(test.text(), subject, rest) : IsTrue(subject);
    if (passes == kKeep) kept.push_back(item);
  }
  return Value::List(std::move(kept), Kind::kGenerator);
}

Value Map(const Value& input, const Arguments& arguments) {
  Values items = IsTrue(input) ? ItemsOf(input) : Values();
  if (arguments.positional.empty()) {
    const Values given = arguments.Bind({{"attribute"}, {"default"}}, 1);
    for (Value& item : items) {
      item = Pick(item, given[0]);
      if (item.is(Kind::kUndefined) && !given[1].is(Kind::kNone)) item = given[1];
    }
  } else {
    if (arguments.positional.size() > kMaxSyntaxDepth) Fail("too many arguments");
    Arguments rest = arguments;
    const Value filter = TakeFirst(rest, "filter");
    for (Value& item : items) item = ApplyFilter(filter.text(), item, rest);
  }
  return Value::List(std::move(items), Kind::kGenerator);
}

Value JoinFilter(const Value& input, const Arguments& arguments) {
  const Values given = arguments.Bind({{"d", Value::String(std::string())}, {"attribute"}});
  Values items = ItemsOf(input);
  for (Value& item : items) item = Pick(item, given[1]);
  return Join(Value::List(std::move(items)), ToString(given[0]));
}

Value Sum(const Value& input, const Arguments& arguments) {
  const Values given = arguments.Bind({{"attribute"}, {"start", Value::Int(0)}});
  Value total = given[1];
  for (const Value& item : ItemsOf(input)) total = Calculate("+", total, Pick(item, given[0]));
  return total;
}

Value Default(const Value& input, const Arguments& arguments) {
  const Values given =
      arguments.Bind({{"default_value", Value::String(std::string())}, {"boolean"}});
  return input.is(Kind::kUndefined) || (IsTrue(given[1]) && !IsTrue(input)) ? given[0] : input;
}

std::string Indentation(const Value& width) {
  return width.is_string() ? width.text()
                           : Calculate("*", Value::String(std::string(" ")), width).text();
}

Value Indent(const Value& input, const Arguments& arguments) {
  const Values given = arguments.Bind({{"width", Value::Int(4)}, {"first"}, {"blank"}});
  const std::string indentation = Indentation(given[0]);
  const std::string text = input.text() + '\n';
  std::string out;
  bool first = true;
  for (const std::string_view line : SplitLines(text)) {
    if (!first) out += '\n';
    if (first ? IsTrue(given[1]) : !line.empty() || IsTrue(given[2])) Append(out, indentation);
    Append(out, line);
    first = false;
  }
  return Value::String(std::move(out));
}

Value ToJsonFilter(const Value& input, const Arguments& arguments) {
  const Values given =
      arguments.Bind({{"ensure_ascii"}, {"indent"}, {"separators"}, {"sort_keys"}});
  JsonStyle style{.ensure_ascii = IsTrue(given[0]), .sort_keys = IsTrue(given[3])};
  if (!given[1].is(Kind::kNone)) {
    style.indent = Indentation(given[1]);
    style.item_separator = ",";
  }
  if (!given[2].is(Kind::kNone)) {
    style.item_separator = GetItem(given[2], Value::Int(0)).text();
    style.key_separator = GetItem(given[2], Value::Int(1)).text();
  }
  return Value::String(ToJson(input, style));
}

std::optional<double> AsNumber(const Value& input) {
  if (input.is_number() || input.is(Kind::kUndefined)) return input.number();
  if (!input.is_string() && !input.is(Kind::kHugeInt)) return std::nullopt;
  Budget::SpendOnText(input.label().size());
  double number = 0;
  return absl::SimpleAtod(input.label(), &number) ? std::optional(number) : std::nullopt;
}

Value ToFloat(const Value& input, const Arguments& arguments) {
  const Value fallback = arguments.Bind({{"default", Value::Float(0)}})[0];
  const std::optional<double> number = AsNumber(input);
  return number ? Value::Float(*number) : fallback;
}

Value ToInt(const Value& input, const Arguments& arguments) {
  const Value fallback = arguments.Bind({{"default", Value::Int(0)}})[0];
  if (input.is_int()) return Value::Int(input.integer());
  const std::optional<double> number = AsNumber(input);
  if (!number || !std::isfinite(*number)) return fallback;
  int64_t exact = 0;
  if (input.is_string() && absl::SimpleAtoi(input.text(), &exact)) return Value::Int(exact);
  if (std::abs(*number) >= 0x1p63) Fail("an integer overflows 64 bits");
  return Value::Int(static_cast<int64_t>(*number));
}

Value Round(const Value& input, const Arguments& arguments) {
  const int64_t digits = arguments.Bind({{"precision", Value::Int(0)}})[0].integer();
  if (digits < 0 || digits > 20) Fail("round supports a precision of 0 to 20");
  if (input.is_int()) return input;
  // Through decimal text, so that 2.675 rounds as the double that it really is.
  const std::string text = absl::StrFormat("%.*f", static_cast<int>(digits), input.number());
  return ToFloat(Value::String(text), {});
}

Value Format(const Value& input, const Arguments& arguments) {
  return Calculate("%", AsString(input), Value::List(arguments.positional, Kind::kTuple));
}

Value Reverse(const Value& input) {
  if (input.is_string()) return Slice(input, {}, {}, Value::Int(-1));
  Values items = ItemsOf(input);
  std::ranges::reverse(items);
  return Value::List(std::move(items), Kind::kGenerator);
}

template <int kIndex>
Value ItemAt(const Value& input) {
  return GetItem(input.is_list() ? input : Value::List(ItemsOf(input)), Value::Int(kIndex));
}

Value Items(const Value& input) {
  return Value::List(input.is(Kind::kUndefined) ? Values() : Entries(input), Kind::kGenerator);
}

Value Escape(const Value& input) {
  return input.is(Kind::kMarkup) ? input
                                 : Value::String(EscapeHtml(ToString(input)), Kind::kMarkup);
}

Value Count(const Value& input) { return Value::Int(static_cast<int64_t>(Length(input))); }

const std::map<std::string_view, Value (*)(const Value&)> kPlainFilters = {
    {"abs", [](const Value& v) { return Calculate("*", v, Value::Int(v.number() < 0 ? -1 : 1)); }},
    {"count", Count},
    {"e", Escape},
    {"escape", Escape},
    {"first", ItemAt<0>},
    {"items", Items},
    {"last", ItemAt<-1>},
    {"length", Count},
    {"list", [](const Value& v) { return Value::List(ItemsOf(v)); }},
    {"reverse", Reverse},
    {"safe", [](const Value& v) { return Value::String(ToString(v), Kind::kMarkup); }},
    {"string", AsString},
    {"title",
     [](const Value& v) { return Value::String(ChangeCase(ToString(v), Case::kTitleWords)); }},
};

const std::map<std::string_view, Value (*)(const Value&, const Arguments&)> kFilters = {
    {"d", Default},
    {"default", Default},
    {"dictsort", DictSort},
    {"float", ToFloat},
    {"format", Format},
    {"indent", Indent},
    {"int", ToInt},
    {"join", JoinFilter},
    {"map", Map},
    {"max", Extreme<true>},
    {"min", Extreme<false>},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"round", Round},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"sort", Sort},
    {"sum", Sum},
    {"tojson", ToJsonFilter},
    {"unique", Unique},
};

}  // namespace

Value ApplyFilter(std::string_view name, const Value& input, const Arguments& arguments) {
  if (const auto filter = kFilters.find(name); filter != kFilters.end()) {
    return filter->second(input, arguments);
  }
  if (const auto filter = kPlainFilters.find(name); filter != kPlainFilters.end()) {
    arguments.Bind({});
    return filter->second(input);
  }
  if (name == "trim") return CallMethod(AsString(input), "strip", arguments);
  if (name == "capitalize" || name == "lower" || name == "upper") {
    return CallMethod(AsString(input), name, arguments);
  }
  if (name != "replace") Fail("unsupported filter '", name, "'");
  const Values given = arguments.Bind({{"old"}, {"new"}, {"count", Value::Int(-1)}}, 2);
  return CallMethod(AsString(input), name, {{AsString(given[0]), AsString(given[1]), given[2]}});
}

}  // namespace longleaf::jinja
