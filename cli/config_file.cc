#include "cli/config_file.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/status.h"
#include "cli/user_text.h"

namespace longleaf::cli {
namespace {

constexpr size_t kMaxConfigBytes = 1 << 20;

std::string FlagName(absl::string_view key) {
  key = absl::StripPrefix(absl::StripAsciiWhitespace(key), "--");
  return absl::AsciiStrToLower(absl::StrReplaceAll(key, {{"_", "-"}}));
}

// Cuts at each `separator` outside quotes. Only a quote that starts a word opens one.
std::vector<absl::string_view> SplitUnquoted(absl::string_view text, char separator) {
  std::vector<absl::string_view> parts;
  size_t start = 0;
  char quote = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char before = i == 0 ? ' ' : text[i - 1];
    if (quote != 0) {
      if (text[i] == quote) quote = 0;
      if (text[i] == '\\' && quote == '"') ++i;
    } else if ((text[i] == '"' || text[i] == '\'') && !absl::ascii_isalnum(before)) {
      quote = text[i];
    } else if (text[i] == separator && (separator != '#' || absl::ascii_isspace(before))) {
      parts.push_back(text.substr(start, i - start));
      start = i + 1;
    }
  }
  parts.push_back(text.substr(start));
  return parts;
}

absl::StatusOr<std::string> Unquote(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || (text.front() != '"' && text.front() != '\'')) return std::string(text);
  if (text.size() < 2 || text.back() != text.front()) {
    return InvalidArgument("the value does not end with the quote that it starts with");
  }
  if (text.front() == '\'') return std::string(text.substr(1, text.size() - 2));
  const absl::StatusOr<Json> json = ParseJson(StdView(text));
  if (!json.ok()) return InvalidArgument("bad escape in double quotes; single quotes take none");
  return json->get<std::string>();
}

absl::StatusOr<std::vector<std::string>> ParseValues(absl::string_view text) {
  text = absl::StripAsciiWhitespace(SplitUnquoted(text, '#').front());
  if (text.empty()) return InvalidArgument("the value is missing");
  std::vector<absl::string_view> items = {text};
  if (text.front() == '[' && text.back() == ']') {
    items = SplitUnquoted(text.substr(1, text.size() - 2), ',');
    if (absl::StripAsciiWhitespace(items.back()).empty()) items.pop_back();
  }
  std::vector<std::string> values;
  for (const absl::string_view item : items) {
    ASSIGN_OR_RETURN(values.emplace_back(), Unquote(item));
  }
  return values;
}

absl::Status AddLine(absl::string_view line, const std::string& place, Config& config) {
  line = absl::StripAsciiWhitespace(line);
  if (line.empty() || line.front() == '#' || line.front() == ';' || line == "---") {
    return absl::OkStatus();
  }
  const size_t separator = line.find_first_of("=:");
  if (separator == absl::string_view::npos) {
    return InvalidArgument("expected `flag = value`; the file has no sections or nesting");
  }
  const std::string name = FlagName(line.substr(0, separator));
  ASSIGN_OR_RETURN(std::vector<std::string> values, ParseValues(line.substr(separator + 1)));
  if (!config.emplace(name, Setting{std::move(values), Cat(place, ": ", name)}).second) {
    return InvalidArgument(name, " is set twice; keep one");
  }
  return absl::OkStatus();
}

absl::StatusOr<Config> ParseJsonConfig(std::string_view text, std::string_view file_name) {
  const absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return Annotate(json.status(), file_name);
  Config config;
  for (const auto& [key, value] : json->get_ref<const Json::object_t&>()) {
    if (value.is_null()) continue;
    Setting& setting = config[FlagName(key)] = {.source = Cat(file_name, ": ", key)};
    for (const Json& item : value.is_array() ? value : Json::array({value})) {
      setting.values.push_back(item.is_string() ? item.get<std::string>() : item.dump());
    }
  }
  return config;
}

}  // namespace

absl::StatusOr<Config> ParseConfig(std::string_view text, std::string_view file_name) {
  if (StdView(absl::StripLeadingAsciiWhitespace(AbslView(text))).starts_with('{')) {
    return ParseJsonConfig(text, file_name);
  }
  Config config;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(AbslView(text), '\n')) {
    const std::string place = Cat(file_name, " line ", ++number);
    RETURN_IF_ERROR(Annotate(AddLine(line, place, config), place));
  }
  return config;
}

absl::StatusOr<Config> ReadConfigFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadUserText(path, kMaxConfigBytes));
  return ParseConfig(text, path.string());
}

}  // namespace longleaf::cli
