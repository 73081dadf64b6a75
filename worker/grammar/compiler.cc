#include "worker/grammar/compiler.h"

#include <xgrammar/compiler.h>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace longleaf {
namespace {

constexpr int64_t kKeptBytes = 192 << 20;
constexpr size_t kMaxErrorBytes = 300;

}  // namespace

// Stop tokens differ by request, so they are the Matcher's business.
GrammarCompiler::GrammarCompiler(const TokenTexts& tokens)
    : compiler_(std::make_shared<xgrammar::GrammarCompiler>(
          xgrammar::TokenizerInfo(tokens, xgrammar::VocabType::RAW, std::nullopt,
                                  /*stop_token_ids=*/std::vector<int32_t>()),
          /*max_threads=*/1, /*cache_enabled=*/true, kKeptBytes)) {}

absl::StatusOr<std::shared_ptr<const Grammar>> GrammarCompiler::Compile(
    const std::string& tag) const {
  try {
    return std::make_shared<const Grammar>(compiler_->CompileStructuralTag(tag));
  } catch (const std::bad_alloc& /*error*/) {
    return InvalidArgument("the constraint takes too much memory to compile; simplify it");
  } catch (const std::exception& error) {
    return GrammarError(error);
  }
}

size_t MemoryOf(const Grammar& grammar) { return grammar.MemorySizeBytes(); }

absl::Status GrammarError(const std::exception& exception) {
  // The reason follows the time, the source file and the condition that failed.
  std::string_view reason = exception.what();
  const auto skip = [&](std::string_view first, std::string_view last) {
    const size_t at = reason.find(last);
    if (reason.starts_with(first) && at != reason.npos) reason.remove_prefix(at + last.size());
  };
  skip("[", ": ");
  skip("Check failed", " is false: ");
  std::string message(absl::StripAsciiWhitespace(AbslView(reason.substr(0, kMaxErrorBytes))));
  // It may quote part of a character.
  for (char& byte : message) byte = absl::ascii_isprint(byte) ? byte : '?';
  return InvalidArgument("the constraint is not valid: ", message);
}

}  // namespace longleaf
