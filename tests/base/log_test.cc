#include "base/log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

namespace longleaf {
namespace {

std::string Logged(LogFormat format, Severity severity, std::initializer_list<LogField> fields) {
  ConfigureLogs(Severity::kInfo, format);
  testing::internal::CaptureStderr();
  Log(severity, "two words", fields);
  return testing::internal::GetCapturedStderr();
}

TEST(LogTest, TextQuotesOnlyWhatNeedsIt) {
  EXPECT_THAT(
      Logged(LogFormat::kText, Severity::kWarning,
             {{"rank", 3}, {"peer", "a:1"}, {"none", absl::OkStatus()}, {"id", "x\nlevel=\"{}%v"}}),
      testing::EndsWith(R"(Z level=warning msg="two words" rank=3 peer=a:1 id="x\nlevel=\"{}%v")"
                        "\n"));
}

TEST(LogTest, JsonStaysOneValidLineWhateverTheValues) {
  const std::string line = Logged(LogFormat::kJson, Severity::kInfo,
                                  {{"count", 7},
                                   {"rate", std::numeric_limits<double>::infinity()},
                                   {"bytes", "\"\n\xff"},
                                   {"long", std::string(100'000, 'x')}});
  EXPECT_EQ(std::ranges::count(line, '\n'), 1);
  EXPECT_LT(line.size(), 3000);
  const nlohmann::json entry = nlohmann::json::parse(line);
  EXPECT_EQ(entry["msg"], "two words");
  EXPECT_EQ(entry["count"], 7);
  EXPECT_EQ(entry["rate"], "inf");
  EXPECT_EQ(entry["bytes"], "\"\n\uFFFD");
}

TEST(LogTest, LeavesOutWhatIsBelowTheLevel) {
  EXPECT_EQ(Logged(LogFormat::kText, Severity::kDebug, {}), "");
}

}  // namespace
}  // namespace longleaf
