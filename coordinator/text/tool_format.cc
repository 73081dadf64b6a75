#include "coordinator/text/tool_format.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "coordinator/text/scanning.h"

namespace longleaf {
namespace {

// Detection takes the first that fits. Most names are vLLM's.
constexpr ToolFormat kFormats[] = {
    {.name = "harmony",
     .signs = {"<|channel|>commentary", "<|message|>", "<|call|>"},
     .marker = "to=functions.",
     .name_close = "<|channel|>commentary json<|message|>",
     .next_call = NextCall::kNever,
     .harmony = true,
     .end_token = "<|call|>"},
    {.name = "gemma4",
     .signs = {"<|tool_call>call:", kGemmaQuote},
     .marker = "<|tool_call>",
     .name_open = "call:",
     .arguments = ArgumentSyntax::kGemma,
     .close = "<tool_call|>",
     .text_comes_last = true,
     .end_token = "<|tool_response>"},
    {.name = "minimax_m3",
     .signs = {"]<]minimax[>[", "<invoke name="},
     .marker = "]<]minimax[>[<tool_call>",
     .open = "\n",
     .name_open = "]<]minimax[>[<invoke name=\"",
     .name_close = "\">",
     .arguments = ArgumentSyntax::kMiniMaxXml,
     .call_close = "]<]minimax[>[</invoke>\n",
     .close = "]<]minimax[>[</tool_call>",
     .next_call = NextCall::kSameBlock},
    {.name = "smollm2",
     .signs = {"<tool_call>[", "\"arguments\":"},
     .marker = "<tool_call>",
     .open = "[",
     .name_open = "{\"name\": \"",
     .name_close = "\", \"arguments\": ",
     .call_close = "}",
     .close = "]</tool_call>",
     .next_call = NextCall::kSameBlock,
     .separator = ", "},
    {.name = "hermes",
     .signs = {"<tool_call>", "\"arguments\":"},
     .marker = "<tool_call>",
     .open = "\n",
     .name_open = "{\"name\": \"",
     .name_close = "\", \"arguments\": ",
     .call_close = "}",
     .close = "\n</tool_call>",
     .separator = "\n"},
    {.name = "qwen3_coder",
     .signs = {"<tool_call>", "<function=", "<parameter="},
     .marker = "<tool_call>",
     .open = "\n",
     .name_open = "<function=",
     .name_close = ">\n",
     .arguments = ArgumentSyntax::kQwenXml,
     .call_close = "</function>",
     .close = "\n</tool_call>",
     .separator = "\n"},
    {.name = "mistral",
     .signs = {"[TOOL_CALLS]", "[ARGS]"},
     .marker = "[TOOL_CALLS]",
     .id_open = "[CALL_ID]",
     .name_close = "[ARGS]",
     .short_ids = true},
    {.name = "mistral_json",
     .signs = {"[TOOL_CALLS]"},
     .marker = "[TOOL_CALLS]",
     .open = "[",
     .name_open = "{\"name\": \"",
     .name_close = "\", \"arguments\": ",
     .call_close = "}",
     .close = "]",
     .next_call = NextCall::kSameBlock,
     .separator = ", ",
     .short_ids = true},
    {.name = "granite",
     .signs = {"<|tool_call|>", "<|start_of_role|>"},
     .marker = "<|tool_call|>",
     .marker_is_optional = true,
     .open = "[",
     .name_open = "{\"name\": \"",
     .name_close = "\", \"arguments\": ",
     .call_close = "}",
     .close = "]",
     .next_call = NextCall::kSameBlock,
     .separator = ", "},
    // Its templates refuse a turn with two calls, though the models do write "{...}; {...}".
    {.name = "llama3_json",
     .signs = {"<|start_header_id|>", "\"parameters\":"},
     .marker = "<|python_tag|>",
     .marker_is_optional = true,
     .name_open = "{\"name\": \"",
     .name_close = "\", \"parameters\": ",
     .call_close = "}",
     .next_call = NextCall::kNever,
     .separator = "; "},
};

template <class Test>
const ToolFormat* FirstThat(Test passes) {
  const auto* found = std::ranges::find_if(kFormats, passes);
  return found == std::end(kFormats) ? nullptr : found;
}

}  // namespace

std::string_view ToolFormat::NameEnd() const { return name_close.empty() ? "{" : Trim(name_close); }

std::string ToolFormat::Spell(std::string_view tool) const {
  if (!call_is_json()) return std::string(tool);
  std::string escaped;
  AppendJsonEscaped(escaped, tool);
  return escaped;
}

std::string ToolFormat::CallHead(std::string_view tool) const {
  return Cat(name_open, Spell(tool), name_close);
}

std::span<const ToolFormat> ToolFormats() { return kFormats; }

const ToolFormat* FindToolFormat(std::string_view name) {
  return FirstThat([name](const ToolFormat& format) { return format.name == name; });
}

const ToolFormat* DetectToolFormat(std::string_view template_source) {
  std::string source(template_source);
  std::erase(source, '\\');
  const auto has = [&](std::string_view sign) { return source.find(sign) != source.npos; };
  return FirstThat(
      [&](const ToolFormat& format) { return std::ranges::all_of(format.signs, has); });
}

void AppendJsonEscaped(std::string& out, std::string_view text) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t";
  constexpr std::string_view kLetters = "\"\\nrt";
  for (const char byte : text) {
    if (const size_t index = kEscaped.find(byte); index != kEscaped.npos) {
      out.append({'\\', kLetters[index]});
    } else if (static_cast<unsigned char>(byte) < ' ') {
      absl::StrAppendFormat(&out, "\\u%04x", byte);
    } else {
      out += byte;
    }
  }
}

std::string QuoteJson(std::string_view text) {
  std::string quoted = "\"";
  AppendJsonEscaped(quoted, text);
  return quoted + '"';
}

}  // namespace longleaf
