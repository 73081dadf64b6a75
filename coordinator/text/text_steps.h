// What happens to a text before BPE, and to a token after it. All of it is immutable once built,
// so any thread may call, and all text must be valid UTF-8.
#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/text/pattern.h"
#include "coordinator/text/unicode.h"

namespace longleaf {

// SentencePiece's stand-in for a space.
inline constexpr std::string_view kMetaspace = "\xE2\x96\x81";

// `to` is at most 3 times as long as `from`, which is not empty.
struct Replacement {
  std::string from;
  std::string to;
};

struct Normalizer {
  struct Prepend {
    std::string text;
  };

  std::string Apply(std::string_view text) const;

  std::vector<std::variant<unicode::NormalForm, Prepend, Replacement>> steps;
};

// Cuts a text into the words within which BPE merges.
struct PreTokenizer {
  struct Split {
    Pattern pattern;
    bool keep_matches = true;
    bool keep_gaps = true;
    bool match_ends_gap = false;  // The two make one word.
  };
  // Starts a piece with a space unless it has one.
  struct PrefixSpace {};
  // Spells each byte as a printable character.
  struct ByteLevel {};
  // Spells spaces as kMetaspace.
  struct Metaspace {
    enum class Prefix { kNever, kFirst, kAlways } prefix;
  };
  using WordSink = absl::FunctionRef<void(std::string_view)>;

  // `at_start` says that nothing comes before `text` in the prompt. No word is empty.
  absl::Status ForEachWord(std::string_view text, bool at_start, WordSink sink) const;

  std::vector<std::variant<Split, PrefixSpace, ByteLevel, Metaspace>> steps;
};

// Turns a token's spelling into the bytes that it stands for.
struct TokenDecoder {
  // `added` marks a token outside BPE's vocabulary, which is spelled as it is written in a text.
  std::string Bytes(std::string_view token, bool added) const;

  std::vector<Replacement> replacements;
  bool byte_level = false;
  bool byte_fallback = false;  // "<0x0A>" is a byte.
  bool drops_leading_space = false;
};

// The spelling of a byte under byte fallback.
std::string FallbackToken(unsigned char byte);

}  // namespace longleaf
