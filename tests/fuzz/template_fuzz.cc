// Reads the input as a template, and as a model's reply.
#include <cstdint>
#include <string_view>

#include "base/check.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/reply_parser.h"

namespace longleaf {
namespace {

void FuzzTemplate(std::string_view source) {
  static const Json kVariables = *ParseJson(R"({
    "messages": [{"role": "user", "content": " é\n"}, {"role": "assistant", "content": ""}],
    "s": "a b", "n": [3, -1.5, 18446744073709551615, null], "d": {"a": {"b": true}}})");
  constexpr size_t kSteps = 20'000;  // Few, to keep each run short.
  const absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source);
  if (parsed.ok()) parsed->Render(kVariables, kSteps).IgnoreError();
}

Reply ParseInPieces(const ReplyFormat& format, std::string_view text, size_t piece) {
  ReplyParser parser(format);
  Reply reply;
  for (size_t at = 0; at < text.size(); at += piece) {
    reply.Append(parser.Feed(text.substr(at, piece)));
  }
  reply.Append(parser.Finish());
  return reply;
}

void FuzzReply(std::string_view text) {
  const auto reasoning = static_cast<Reasoning>(text.size() % 3);
  for (const ToolFormat& calls : ToolFormats()) {
    const ReplyFormat format{.calls = &calls, .reasoning = reasoning, .harmony = calls.harmony};
    const Reply whole = ParseInPieces(format, text, text.size());
    LONGLEAF_CHECK(whole == ParseInPieces(format, text, 1 + text.size() % 7));
    for (const ToolCall& call : whole.tool_calls) LONGLEAF_CHECK(call.arguments.starts_with('{'));
    // With nothing to split off, nothing may be lost.
    LONGLEAF_CHECK(format.harmony || reasoning != Reasoning::kNone || !whole.tool_calls.empty() ||
                   whole.content == text);
  }
}

}  // namespace
}  // namespace longleaf

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  longleaf::FuzzTemplate(input);
  longleaf::FuzzReply(input);
  return 0;
}
