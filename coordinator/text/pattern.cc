#include "coordinator/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "base/status.h"

namespace longleaf {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// The files are written for Oniguruma, whose \s is the White_Space property. PCRE2's adds U+180E.
std::string WithUnicodeSpaces(std::string_view regex) {
  std::string out;
  while (!regex.empty()) {
    const std::string_view item = regex.substr(0, regex[0] == '\\' ? 2 : 1);
    out += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    regex.remove_prefix(item.size());
  }
  return out;
}

struct Scratch {
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

absl::StatusOr<Pattern> Pattern::Compile(std::string_view regex) {
  return Compile(WithUnicodeSpaces(regex), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
}

absl::StatusOr<Pattern> Pattern::Literal(std::string_view text) {
  return Compile(text, PCRE2_LITERAL);
}

absl::StatusOr<Pattern> Pattern::Compile(std::string_view source, unsigned options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  Pattern pattern;
  pattern.code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                    options | PCRE2_UTF, &error, &offset, nullptr),
                      pcre2_code_free);
  if (!pattern.code_) return InvalidArgument("invalid regular expression: ", ErrorText(error));
  // Where the system forbids generated code, the interpreter gives the same matches.
  pcre2_jit_compile(pattern.code_.get(), PCRE2_JIT_COMPLETE);
  return pattern;
}

absl::StatusOr<Pattern::Match> Pattern::Find(std::string_view text, size_t from) const {
  thread_local Scratch scratch;
  // Real patterns backtrack over a run of spaces once or twice, so the budget grows with the text.
  pcre2_set_match_limit(scratch.context.get(),
                        std::min<size_t>(1'000'000 + 16 * text.size(), UINT32_MAX));
  const int result =
      pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                  PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, scratch.data.get(), scratch.context.get());
  if (result == PCRE2_ERROR_NOMATCH) return Match{text.size(), text.size()};
  if (result < 0) {
    return InvalidArgument("the tokenizer's regular expression failed on this text: ",
                           ErrorText(result));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(scratch.data.get());
  return Match{bounds[0], bounds[1]};
}

}  // namespace longleaf
