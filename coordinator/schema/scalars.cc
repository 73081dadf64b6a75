#include "coordinator/schema/scalars.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "coordinator/schema/pattern.h"

namespace longleaf {
namespace {

// xgrammar has a grammar for each of these.
constexpr std::string_view kBuiltInFormats[] = {
    "duration", "email", "hostname",      "ipv6",        "json-pointer", "relative-json-pointer",
    "uri",      "uuid",  "uri-reference", "uri-template"};
// Any string fits these.
constexpr std::string_view kOpenFormats[] = {"binary", "directory-path", "file-path", "password",
                                             "path"};

// xgrammar's own would allow the 31st of February, a 61st second and leading zeros.
std::optional<std::string> FormatPattern(std::string_view format, bool has_length) {
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
      R"((0[13578]|1[02])-31)|([1-9]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29))";
  const std::string time =
      R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return Cat(date, "T", time);
  if (format == "ipv4") return Cat("(", byte, "\\.){3}", byte);
  // pydantic's URLs come with lengths, which only a simple pattern can take.
  if (format == "uri" && has_length) return R"(https?://[a-z0-9][\w.~!$&()*+,;=/?-]*)";
  return std::nullopt;
}

// Patterns with lookahead that popular libraries emit, and ones that allow only what those do.
std::string_view WithoutLookahead(std::string_view pattern) {
  constexpr std::pair<std::string_view, std::string_view> kKnown[] = {
      // pydantic's Decimal.
      {R"(^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$)", R"([+-]?\d+(\.\d+)?)"},
      // Zod's email.
      {R"(^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@)"
       R"(([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$)",
       R"([\w+-]+(\.[\w+-]+)*@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,})"}};
  const auto* known = std::ranges::find(kKnown, pattern, [](auto pair) { return pair.first; });
  return known == std::end(kKnown) ? pattern : known->second;
}

// The tightest of an inclusive and an exclusive bound, for whole numbers. `up` is +1 for a lower
// bound and -1 for an upper one.
std::optional<int64_t> TakeIntegerBound(Keywords& keywords, const char* inclusive,
                                        const char* exclusive, int up) {
  constexpr long double kLargest = 9e18L;  // xgrammar takes 64 bits.
  std::optional<long double> tightest;
  for (const char* name : {inclusive, exclusive}) {
    const Json* value = keywords.Take(name, &Json::is_number);
    if (value == nullptr) continue;
    const long double given = up * value->get<long double>();
    const long double bound = name == exclusive ? std::floor(given) + 1 : std::ceil(given);
    if (bound > kLargest) {
      keywords.Refuse(name, "it is too large");
    } else {
      tightest = std::max(tightest.value_or(-kLargest), bound);
    }
  }
  if (!tightest) return std::nullopt;
  return up * static_cast<int64_t>(*tightest);
}

}  // namespace

Json StringSchema(Keywords& keywords) {
  Json schema = {{"type", "string"}};
  Count length = {keywords.TakeCount("minLength").value_or(0),
                  keywords.TakeCount("maxLength").value_or(Count::kAny)};
  if (length.least > length.most) {
    keywords.Refuse("minLength", "it is above maxLength");
    length = {};
  }
  const Json* given_format = keywords.Take("format", &Json::is_string);
  const auto format = given_format ? given_format->get<std::string>() : "";
  std::optional<std::string> pattern = FormatPattern(format, length != Count{});

  // Zod writes both a format and the pattern that it means by it.
  const Json* given_pattern = keywords.Take("pattern", &Json::is_string);
  if (given_pattern) pattern = WithoutLookahead(given_pattern->get_ref<const std::string&>());
  if (pattern) {
    const absl::StatusOr<std::string> translated = TranslatePattern(*pattern, length);
    if (translated.ok()) return {{"type", "string"}, {"pattern", *translated}};
    keywords.Refuse(given_pattern ? "pattern" : "format", StdView(translated.status().message()));
  } else if (std::ranges::count(kBuiltInFormats, format) > 0) {
    if (length == Count{}) return {{"type", "string"}, {"format", format}};
    keywords.Refuse("format", Cat(format, " cannot be combined with minLength or maxLength"));
  } else if (given_format && std::ranges::count(kOpenFormats, format) == 0) {
    keywords.Refuse("format", Cat(format, " is not a known format"));
  }
  if (length.least > 0) schema["minLength"] = length.least;
  if (length.most < Count::kAny) schema["maxLength"] = length.most;
  return schema;
}

Json IntegerSchema(Keywords& keywords) {
  // xgrammar's limits for multipleOf.
  constexpr int kMaxFactor = 1024;
  constexpr int kMaxRange = 10000;

  Json schema = {{"type", "integer"}};
  const auto least = TakeIntegerBound(keywords, "minimum", "exclusiveMinimum", +1);
  const auto most = TakeIntegerBound(keywords, "maximum", "exclusiveMaximum", -1);
  if (least && most && *least > *most) {
    keywords.Refuse("minimum", "no whole number lies in the range");
    return schema;
  }
  if (least) schema["minimum"] = *least;
  if (most) schema["maximum"] = *most;
  if (const int64_t factor = keywords.TakeCount("multipleOf").value_or(1); factor != 1) {
    const bool is_narrow = least && most && *most - kMaxRange < *least;
    if (factor > 0 && factor <= kMaxFactor && (is_narrow || (!least && !most))) {
      schema["multipleOf"] = factor;
    } else {
      keywords.Refuse("multipleOf", Cat("it may be from 1 to ", kMaxFactor, ", with no bounds or ",
                                        "with a range of at most ", kMaxRange, " numbers"));
    }
  }
  return schema;
}

Json NumberSchema(Keywords& keywords) {
  Json schema = {{"type", "number"}};
  for (const char* name : {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
    if (const Json* bound = keywords.Take(name, &Json::is_number)) schema[name] = *bound;
  }
  if (keywords.Take("multipleOf")) keywords.Refuse("multipleOf", "it needs the type integer");
  return schema;
}

}  // namespace longleaf
