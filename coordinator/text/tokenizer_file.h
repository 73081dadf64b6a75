// Reads tokenizer.json and the files that amend it. Anything unsupported is refused by name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/text/added_tokens.h"
#include "coordinator/text/bpe.h"
#include "coordinator/text/text_steps.h"

namespace longleaf {

inline constexpr int32_t kMaxVocabulary = 1 << 21;
inline constexpr size_t kMaxAddedTokenBytes = 1024;
inline constexpr size_t kMaxTokenizerSteps = 8;  // In each Sequence.

struct TokenizerFile {
  Bpe bpe;
  std::map<int32_t, AddedToken> added;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  TokenDecoder decoder;
  std::vector<int32_t> prefix;  // The special tokens around a text.
  std::vector<int32_t> suffix;
};

absl::StatusOr<TokenizerFile> ReadTokenizerFolder(const std::filesystem::path& folder);
absl::StatusOr<TokenizerFile> ParseTokenizerJson(std::string_view text);

}  // namespace longleaf
