// Byte-pair encoding of single words.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "coordinator/text/token_table.h"

namespace longleaf {

// A vocabulary and its merges. Once they are added, any thread may use it through an Encoder.
class Bpe {
 public:
  class Encoder;

  // A character outside the vocabulary becomes its bytes, or else `unknown`, or else nothing.
  struct Options {
    bool byte_fallback = false;
    std::string unknown;
    bool fuse_unknown = false;   // One `unknown` for a whole run.
    bool ignore_merges = false;  // A word that is in the vocabulary is one token.
  };

  Bpe(TokenTable tokens, const Options& options);
  Bpe(Bpe&&) = default;

  // Earlier merges go first. Both parts and their sum must be in the vocabulary.
  absl::Status AddMerge(std::string_view left, std::string_view right);

  std::optional<int32_t> Find(std::string_view token) const;
  const TokenTable& tokens() const { return tokens_; }

 private:
  static constexpr int32_t kNone = -1;

  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  int32_t CharId(std::string_view character) const;
  const Merge* FindMerge(int32_t left, int32_t right) const;
  size_t IndependentPrefix(std::string_view word) const;

  TokenTable tokens_;
  absl::flat_hash_map<std::string_view, int32_t> ids_;  // The keys lie in tokens_.
  absl::flat_hash_map<uint64_t, Merge> merges_;
  uint32_t next_rank_ = 0;
  std::array<int32_t, 0x800> short_char_ids_;  // By code point, for one and two bytes of UTF-8.
  std::array<int32_t, 256> fallback_ids_;
  absl::flat_hash_set<char32_t> merges_with_space_;  // Characters that join a following kMetaspace.
  int32_t unknown_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

// The working memory for one text. Appends to `ids`, which may only grow while it lives.
class Bpe::Encoder {
 public:
  Encoder(const Bpe& bpe, std::vector<int32_t>& ids) : bpe_(bpe), ids_(ids) {}

  // Merging takes over 20 bytes of memory for each of the word's.
  static constexpr size_t kMaxWordBytes = size_t{4} << 20;

  // Takes O(n log n) for n bytes of valid UTF-8.
  void AddWord(std::string_view word);
  // Whether a word was too long, and so left out.
  bool overflowed() const { return overflowed_; }

 private:
  // A node of a linked list within symbols_. One that was merged away has the id kNone.
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
  };

  void AddPart(std::string_view part);
  void Spell(std::string_view part);
  void QueueMerge(int32_t position);
  void MergeAll();

  const Bpe& bpe_;
  std::vector<int32_t>& ids_;
  bool overflowed_ = false;
  std::vector<Symbol> symbols_;
  std::vector<std::pair<uint32_t, int32_t>> queue_;  // A min-heap of rank and position.
  absl::flat_hash_map<std::string, std::pair<size_t, size_t>> seen_;  // Words' ranges in ids_.
};

}  // namespace longleaf
