#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace xgrammar {
class CompiledGrammar;
class GrammarCompiler;
}  // namespace xgrammar

namespace longleaf {

// What an answer must match, with what each of its states allows of one vocabulary. Immutable.
using Grammar = xgrammar::CompiledGrammar;

// The bytes of each of a model's tokens. A token with none is never allowed.
using TokenTexts = std::vector<std::string>;
using TokenReader = std::function<absl::StatusOr<TokenTexts>()>;

// Any thread may call. It keeps the work done on each rule, so a new schema mostly costs little.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(const TokenTexts& tokens);

  // Takes a structural tag. Nothing bounds its time, memory or stack: see TrialProcess.
  absl::StatusOr<std::shared_ptr<const Grammar>> Compile(const std::string& tag) const;

 private:
  std::shared_ptr<xgrammar::GrammarCompiler> compiler_;
};

size_t MemoryOf(const Grammar& grammar);

// INVALID_ARGUMENT, for one of xgrammar's exceptions.
absl::Status GrammarError(const std::exception& exception);

}  // namespace longleaf
