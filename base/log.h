// Structured logs on standard error, one line each. Any thread may call.
//
//   Log(Severity::kInfo, "group formed", {{"ranks", 4}, {"address", address}});
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/status.h"

namespace longleaf {

enum class Severity : uint8_t { kDebug, kInfo, kWarning, kError };
enum class LogFormat : uint8_t { kText, kJson };  // Text is logfmt.

// A value may be any bytes: it is escaped, and cut after 2 KiB. A field with an empty value is left
// out. Prompts and keys do not belong in logs.
struct LogField {
  LogField(std::string_view key, std::string_view text) : key(key), value(text) {}
  LogField(std::string_view key, const absl::Status& error)
      : key(key), value(StdView(error.message())) {}
  template <class Number>
    requires std::integral<Number> || std::floating_point<Number>
  LogField(std::string_view key, Number number) : key(key), value(Cat(number)), is_number(true) {}

  std::string_view key;
  std::string value;
  bool is_number = false;
};

// Until this is called, logs are text from kInfo up.
void ConfigureLogs(Severity least, LogFormat format);

void Log(Severity severity, std::string_view message, std::initializer_list<LogField> fields = {});

}  // namespace longleaf
