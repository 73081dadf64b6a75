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
// Zod's names for a pattern that fixes only a part of the string.
constexpr std::string_view kPartialFormats[] = {"ends_with", "includes", "starts_with"};

constexpr char kEmail[] = R"([\w+-]+(\.[\w+-]+)*@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,})";
constexpr int64_t kLargestInteger = 9'000'000'000'000'000'000;  // xgrammar takes 64 bits.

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
  const std::string ipv4 = Cat("(", byte, "\\.){3}", byte);
  if (format == "ipv4") return ipv4;

  // The rest are pydantic's.
  if (format == "ipvanyaddress") return Cat(ipv4, "|([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}");
  if (format == "name-email") return Cat("[A-Za-z]+( [A-Za-z]+)* <", kEmail, ">");
  if (format.size() == 5 && format >= "uuid1" && format <= "uuid8") {
    return Cat("[0-9a-f]{8}-[0-9a-f]{4}-", std::string(format.substr(4)),
               "[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}");
  }
  if (format == "base64" || format == "base64url") {
    const std::string digit = format == "base64" ? "[A-Za-z0-9+/]" : "[A-Za-z0-9_-]";
    return Cat("(", digit, "{4})*(", digit, "{2}==|", digit, "{3}=)?");
  }
  // Its URLs come with lengths, which only a simple pattern can take.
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
       kEmail}};
  const auto* known = std::ranges::find(kKnown, pattern, [](auto pair) { return pair.first; });
  return known == std::end(kKnown) ? pattern : known->second;
}

// Zod writes both a format and the pattern that it means by it. Only the pattern can be enforced,
// so one that plainly leaves a part of the string open cannot stand for the format.
bool StandsFor(std::string_view pattern, std::string_view format) {
  if (std::ranges::count(kOpenFormats, format) + std::ranges::count(kPartialFormats, format) > 0) {
    return true;
  }
  return pattern.starts_with('^') && pattern.ends_with('$') &&
         WithoutLookahead(pattern).find(".*") == std::string_view::npos;
}

// Narrows the bounds to those of a format such as int32 or uint8.
void TakeIntegerFormat(Keywords& keywords, std::optional<int64_t>& least,
                       std::optional<int64_t>& most) {
  for (const int bits : {8, 16, 32, 64}) {
    const bool is_signed = keywords.Is("format", Cat("int", bits));
    if (!is_signed && !keywords.Is("format", Cat("uint", bits))) continue;
    keywords.Take("format");
    const int64_t top = bits == 64 ? kLargestInteger : (int64_t{1} << (bits - int{is_signed})) - 1;
    const int64_t bottom = is_signed ? -top - 1 : 0;
    least = std::max(least.value_or(bottom), bottom);
    most = std::min(most.value_or(top), top);
  }
}

// The tightest of an inclusive and an exclusive bound, for whole numbers. `up` is +1 for a lower
// bound and -1 for an upper one.
std::optional<int64_t> TakeIntegerBound(Keywords& keywords, const char* inclusive,
                                        const char* exclusive, int up) {
  constexpr long double kLargest = kLargestInteger;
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

  const Json* given_pattern = keywords.Take("pattern", &Json::is_string);
  if (given_pattern) {
    const auto& text = given_pattern->get_ref<const std::string&>();
    if (given_format && !StandsFor(text, format)) {
      keywords.Refuse("format", "a pattern beside it must spell out the whole string, from ^ to $");
    }
    pattern = WithoutLookahead(text);
  }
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
  auto least = TakeIntegerBound(keywords, "minimum", "exclusiveMinimum", +1);
  auto most = TakeIntegerBound(keywords, "maximum", "exclusiveMaximum", -1);
  TakeIntegerFormat(keywords, least, most);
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
