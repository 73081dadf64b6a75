// Errors and limits. What templates render is judged in test_chat_template.py.
#include <gmock/gmock.h>

#include <thread>

#include "coordinator/text/jinja/template.h"

namespace longleaf::jinja {
namespace {

using testing::HasSubstr;

absl::StatusOr<std::string> Render(std::string_view source, const Json& variables = Json::object(),
                                   size_t max_steps = 1'000'000) {
  ASSIGN_OR_RETURN(const Template parsed, Template::Parse(source));
  return parsed.Render(variables, max_steps);
}

std::string ErrorOf(std::string_view source) {
  return std::string(Render(source).status().message());
}

std::string Repeat(std::string_view text, int count) {
  std::string out;
  for (int i = 0; i < count; ++i) out += text;
  return out;
}

// Sets ns.x to `next`, 200 times over.
std::string Grow(std::string_view next) {
  return Cat("{% set ns = namespace(x='a') %}{% for i in range(200) %}{% set ns.x = ", next,
             " %}{% endfor %}");
}

TEST(Jinja, ErrorsNameTheLineAndTheConstruct) {
  const std::pair<const char*, const char*> kCases[] = {
      {"{% include 'x' %}", "unsupported tag 'include'"},
      {"{% endif %}", "unexpected tag 'endif'"},
      {"{% if 1 %}\n\n", "a block is not closed with 'endif'"},
      {"{% break %}", "'break' must be in a loop"},
      {"{% for x in y recursive %}", "unsupported recursive loop"},
      {"{{ 1\n", "a tag is not closed with '}}'"},
      {"{{ 'a\n }}", "a string is not closed"},
      {"{# a", "a comment is not closed"},
      {"{{ 1 + }}", "expected an expression, not '}}'"},
      {"{{ 1 ? 2 }}", "unexpected character '?'"},
      {"{{ 1|wordwrap }}", "unsupported filter 'wordwrap'"},
      {"{{ 1 is filter }}", "unsupported test 'filter'"},
      {"{{ [].append(1) }}", "unsupported function or method 'append'"},
      {"{{ 1|tojson(colour=1) }}", "unexpected argument 'colour'"},
      {"{{ a.b }}", "'a' is undefined"},
      {"{{ 'a' + 1 }}", "cannot apply + to a string and an integer"},
      {"{{ 1 // 0 }}", "division by zero"},
      {"{{ 2 ** 63 }}", "an integer overflows 64 bits"},
      {"{{ [1]|select }}", "cannot print a generator"},
      {"{{ raise_exception('No.') }}", "No."},
  };
  for (const auto& [source, message] : kCases) {
    EXPECT_THAT(ErrorOf(Cat("text\r\n{#\n#}", source)), HasSubstr(Cat("line 3: ", message)));
  }
}

TEST(Jinja, NestingIsBounded) {
  constexpr int kMany = 2'000;
  for (const std::string& source : {
           "{{" + Repeat("(", kMany),
           "{{" + Repeat("[", kMany),
           "{{" + Repeat("not ", kMany),
           "{{" + Repeat(" -", kMany),
           "{{ 1" + Repeat("+1", kMany),
           "{{ a" + Repeat(".b", kMany),
           "{% set " + Repeat("(", kMany),
           Repeat("{% if 1 %}", kMany),
           std::string("{% macro f() %}{{ f() }}{% endmacro %}{{ f()"),
           Grow("[ns.x]") + "{{ 1",
       }) {
    const char* close = source.ends_with("%}") ? "" : source.starts_with("{% set (") ? "%}" : " }}";
    EXPECT_THAT(ErrorOf(source + close), HasSubstr("levels deep")) << source.substr(0, 40);
  }
}

TEST(Jinja, WorkAndSizeAreBounded) {
  EXPECT_THAT(
      ErrorOf("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"),
      HasSubstr("steps"));
  EXPECT_THAT(ErrorOf("{{ [] * 2 ** 62 }}"), HasSubstr("steps"));
  EXPECT_THAT(ErrorOf("{{ range(100001) }}"), HasSubstr("range"));
  EXPECT_THAT(ErrorOf(std::string(kMaxSourceBytes + 1, 'a')), HasSubstr("1 MiB"));
  EXPECT_THAT(Render(Grow("ns.x + ns.x"), Json::object(), kMaxSteps).status().message(),
              HasSubstr("64 MiB"));
  // Small in memory, but with 2^100 leaves.
  const std::string tree = Grow("[ns.x, ns.x] if i < 100 else ns.x");
  for (const char* use : {"{{ ns.x }}", "{{ ns.x|tojson }}", "{{ ns.x == ns.x }}"}) {
    EXPECT_THAT(ErrorOf(tree + use), HasSubstr("steps")) << use;
  }
}

TEST(Jinja, AMacroCannotOutliveItsScope) {
  EXPECT_THAT(ErrorOf(Grow("ns") + "{% for i in [1] %}{% macro f() %}{{ i }}{% endmacro %}"
                                   "{% set ns.f = f %}{% endfor %}{{ ns.x.f() }}"),
              HasSubstr("outside the block"));
}

TEST(Jinja, ThreadsShareATemplate) {
  const Template shared = *Template::Parse(
      "{% set ns = namespace(sum=0) %}{% for i in range(2000) %}{% set ns.sum = ns.sum + k %}"
      "{% endfor %}{{ ns.sum }}");
  std::vector<std::jthread> threads;
  for (int k = 0; k < 4; ++k) {
    threads.emplace_back([&, k] { EXPECT_EQ(*shared.Render({{"k", k}}), Cat(2000 * k)); });
  }
}

}  // namespace
}  // namespace longleaf::jinja
