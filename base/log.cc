#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"

namespace longleaf {
namespace {

constexpr size_t kMaxValueBytes = 2048;

std::atomic<Severity> least_severity = Severity::kInfo;
std::atomic<LogFormat> log_format = LogFormat::kText;

// Loggers are never destroyed, since threads may log while the process exits.
spdlog::logger* NewLogger(const char* pattern) {
  auto* logger = new spdlog::logger("", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern(pattern, spdlog::pattern_time_type::utc);
  logger->set_level(spdlog::level::debug);
  return logger;
}

spdlog::logger& LoggerFor(LogFormat format) {
  static auto* const text = NewLogger("time=%Y-%m-%dT%H:%M:%S.%eZ level=%l%v");
  static auto* const json = NewLogger(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l"%v})");
  return format == LogFormat::kJson ? *json : *text;
}

spdlog::level::level_enum LevelOf(Severity severity) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  return kLevels[static_cast<int>(severity)];
}

// JSON's escapes suit logfmt too.
std::string Quote(std::string_view text) {
  const nlohmann::json value =
      text.size() > kMaxValueBytes ? Cat(text.substr(0, kMaxValueBytes), "...") : std::string(text);
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

bool IsBareWord(std::string_view text) {
  return text.size() <= kMaxValueBytes && std::ranges::all_of(text, [](char c) {
           return absl::ascii_isgraph(c) && c != '"' && c != '=' && c != '\\';
         });
}

std::string Render(const LogField& field, LogFormat format) {
  if (field.value.empty()) return "";
  if (format == LogFormat::kText) {
    return Cat(" ", field.key, "=", IsBareWord(field.value) ? field.value : Quote(field.value));
  }
  // JSON has no "inf" or "nan".
  const bool bare = field.is_number && absl::ascii_isdigit(field.value.back());
  return Cat(",", Quote(field.key), ":", bare ? field.value : Quote(field.value));
}

}  // namespace

void ConfigureLogs(Severity least, LogFormat format) {
  least_severity = least;
  log_format = format;
}

void Log(Severity severity, std::string_view message, std::initializer_list<LogField> fields) {
  if (severity < least_severity) return;
  const LogFormat format = log_format;
  std::string line = Render({"msg", message}, format);
  for (const LogField& field : fields) line += Render(field, format);
  LoggerFor(format).log(LevelOf(severity), spdlog::string_view_t(line));
}

}  // namespace longleaf
