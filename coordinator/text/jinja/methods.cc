// The methods of strings, dicts, lists and loops. As in Jinja's sandbox, none changes its object.
#include <algorithm>

#include "absl/strings/numbers.h"
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/limits.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/strings.h"

namespace longleaf::jinja {
namespace {

using Methods = std::map<std::string_view, Value (*)(const Value&, const Arguments&)>;

Value ListOf(const Pieces& pieces) {
  Budget::Spend(2 * pieces.size());  // Each takes a block of memory.
  Values items;
  for (const std::string_view piece : pieces) items.push_back(Value::String(piece));
  return Value::List(std::move(items));
}

template <Ends kEnds>
Value StripMethod(const Value& self, const Arguments& arguments) {
  const Value characters = arguments.Bind({{"chars"}})[0];
  return Value::String(characters.is(Kind::kNone) ? Strip(self.text(), kEnds)
                                                  : Strip(self.text(), kEnds, characters.text()));
}

template <Case kCase>
Value CaseMethod(const Value& self, const Arguments& arguments) {
  arguments.Bind({});
  return Value::String(ChangeCase(self.text(), kCase));
}

template <Ends kFrom>
Value SplitMethod(const Value& self, const Arguments& arguments) {
  const Values given = arguments.Bind({{"sep"}, {"maxsplit", Value::Int(-1)}});
  const int64_t limit = given[1].integer();
  if (!given[0].is(Kind::kNone)) {
    return ListOf(kFrom == Ends::kLeft ? Split(self.text(), given[0].text(), limit)
                                       : SplitFromRight(self.text(), given[0].text(), limit));
  }
  if (kFrom == Ends::kRight && limit >= 0) Fail("rsplit with a limit needs a separator");
  return ListOf(SplitAtSpace(self.text(), limit));
}

Value SplitLinesMethod(const Value& self, const Arguments& arguments) {
  return ListOf(SplitLines(self.text(), IsTrue(arguments.Bind({{"keepends"}})[0])));
}

template <Ends kEnd>
bool HasAffix(std::string_view text, std::string_view affix) {
  Budget::SpendOnText(affix.size());
  return kEnd == Ends::kLeft ? text.starts_with(affix) : text.ends_with(affix);
}

template <Ends kEnd>
Value HasAffixMethod(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.BindOne("affix");
  const auto matches = [&](const Value& one) { return HasAffix<kEnd>(self.text(), one.text()); };
  return Value::Bool(affix.is(Kind::kTuple) ? std::ranges::any_of(affix.items(), matches)
                                            : matches(affix));
}

template <Ends kEnd>
Value RemoveAffixMethod(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.BindOne("affix");
  if (!HasAffix<kEnd>(self.text(), affix.text())) return self;
  const size_t size = affix.text().size();
  return Value::String(
      self.text().substr(kEnd == Ends::kLeft ? size : 0, self.text().size() - size));
}

template <size_t (*kFind)(std::string_view, std::string_view)>
Value FindMethod(const Value& self, const Arguments& arguments) {
  const std::string_view text = self.text();
  const size_t at = kFind(text, arguments.BindOne("sub").text());
  return Value::Int(at == text.npos ? -1 : CountCharacters(text.substr(0, at)));
}

Value CountMethod(const Value& self, const Arguments& arguments) {
  const Value wanted = arguments.BindOne("value");
  if (self.is_string()) return Value::Int(std::ssize(Split(self.text(), wanted.text())) - 1);
  return Value::Int(
      std::ranges::count_if(self.items(), [&](const Value& item) { return Equal(item, wanted); }));
}

Value IndexMethod(const Value& self, const Arguments& arguments) {
  if (self.is_string()) {
    const Value index = FindMethod<Find>(self, arguments);
    if (index.integer() >= 0) return index;
  } else {
    const Value wanted = arguments.BindOne("value");
    for (int64_t i = 0; i < std::ssize(self.items()); ++i) {
      if (Equal(self.items()[i], wanted)) return Value::Int(i);
    }
  }
  Fail("index() did not find its argument");
}

Value ReplaceMethod(const Value& self, const Arguments& arguments) {
  const Values given = arguments.Bind({{"old"}, {"new"}, {"count", Value::Int(-1)}}, 2);
  return Value::String(Replace(self.text(), given[0].text(), given[1].text(), given[2].integer()));
}

Value JoinMethod(const Value& self, const Arguments& arguments) {
  const Value all = Iterate(arguments.BindOne("iterable"));
  for (const Value& item : all.items()) {
    if (!item.is_string()) item.Mismatch("a string to join");
  }
  return Join(all, self.text());
}

const Value& FormatField(std::string_view field, size_t& next, const Arguments& arguments) {
  Budget::Spend(arguments.named.size());
  for (const auto& [name, value] : arguments.named) {
    if (name == field) return value;
  }
  size_t index = next++;
  if ((!field.empty() && !absl::SimpleAtoi(AbslView(field), &index)) ||
      index >= arguments.positional.size()) {
    Fail("format() supports only {}, {0} and {name}, each with its argument");
  }
  return arguments.positional[index];
}

Value FormatMethod(const Value& self, const Arguments& arguments) {
  std::string_view format = self.text();
  Budget::SpendOnText(format.size());
  std::string out;
  size_t next = 0;
  for (size_t at; (at = format.find_first_of("{}")) != format.npos;) {
    Append(out, format.substr(0, at));
    format.remove_prefix(at);
    if (format.starts_with("{{") || format.starts_with("}}")) {
      out += format[0];
      format.remove_prefix(2);
      continue;
    }
    const size_t close = format.find('}');
    if (close == 0 || close == format.npos) Fail("unmatched brace in format()");
    Print(out, FormatField(format.substr(1, close - 1), next, arguments));
    format.remove_prefix(close + 1);
  }
  Append(out, format);
  return Value::String(std::move(out));
}

Value IsSpaceMethod(const Value& self, const Arguments& arguments) {
  arguments.Bind({});
  return Value::Bool(IsTrue(self) && Strip(self.text()).empty());
}

Value GetMethod(const Value& self, const Arguments& arguments) {
  const Values given = arguments.Bind({{"key"}, {"default"}}, 1);
  const Value* found = self.Find(given[0]);
  return found != nullptr ? *found : given[1];
}

Values Keys(const Value& dict) { return dict.items(); }
Values DictValues(const Value& dict) { return dict.values(); }

template <Values (*kView)(const Value&)>
Value ViewMethod(const Value& self, const Arguments& arguments) {
  arguments.Bind({});
  return Value::List(kView(self));
}

Value CycleMethod(const Value& loop, const Arguments& arguments) {
  if (arguments.positional.empty()) Fail("cycle() needs arguments");
  return arguments.positional[loop.items()[1].integer() % arguments.positional.size()];
}

const Methods kStringMethods = {
    {"capitalize", CaseMethod<Case::kCapitalized>},
    {"count", CountMethod},
    {"endswith", HasAffixMethod<Ends::kRight>},
    {"find", FindMethod<Find>},
    {"format", FormatMethod},
    {"index", IndexMethod},
    {"isspace", IsSpaceMethod},
    {"join", JoinMethod},
    {"lower", CaseMethod<Case::kLower>},
    {"lstrip", StripMethod<Ends::kLeft>},
    {"removeprefix", RemoveAffixMethod<Ends::kLeft>},
    {"removesuffix", RemoveAffixMethod<Ends::kRight>},
    {"replace", ReplaceMethod},
    {"rfind", FindMethod<FindLast>},
    {"rsplit", SplitMethod<Ends::kRight>},
    {"rstrip", StripMethod<Ends::kRight>},
    {"split", SplitMethod<Ends::kLeft>},
    {"splitlines", SplitLinesMethod},
    {"startswith", HasAffixMethod<Ends::kLeft>},
    {"strip", StripMethod<Ends::kBoth>},
    {"title", CaseMethod<Case::kTitle>},
    {"upper", CaseMethod<Case::kUpper>},
};
const Methods kDictMethods = {
    {"get", GetMethod},
    {"items", ViewMethod<Entries>},
    {"keys", ViewMethod<Keys>},
    {"values", ViewMethod<DictValues>},
};
const Methods kListMethods = {{"count", CountMethod}, {"index", IndexMethod}};
const Methods kLoopMethods = {{"cycle", CycleMethod}};
const Methods kNoMethods;

const Methods& MethodsOf(const Value& object) {
  if (object.is_string()) return kStringMethods;
  if (object.is(Kind::kDict)) return kDictMethods;
  if (object.is_list()) return kListMethods;
  return object.is(Kind::kLoop) ? kLoopMethods : kNoMethods;
}

}  // namespace

bool HasMethod(const Value& object, std::string_view name) {
  return MethodsOf(object).contains(name);
}

Value CallMethod(const Value& object, std::string_view name, const Arguments& arguments) {
  return MethodsOf(object).at(name)(object, arguments);
}

}  // namespace longleaf::jinja
