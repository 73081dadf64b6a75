// Tokens such as "<|im_start|>", which are found in a text before BPE sees it.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace longleaf {

struct AddedToken {
  int32_t id;
  std::string text;
  bool special = false;
  bool normalized = false;   // Found after normalisation rather than before.
  bool single_word = false;  // Not found inside a word.
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.
};

// Finds the leftmost token, and of those the longest. Once they are added, any thread may call.
class AddedTokenFinder {
 public:
  // Gets the text between two tokens, and whether nothing came before it.
  using GapSink = absl::FunctionRef<absl::Status(std::string_view gap, bool at_start)>;

  void Add(AddedToken token);

  // Walks valid UTF-8 in order: a token goes to `ids`, and a gap that is not empty to `sink`.
  absl::Status Split(std::string_view text, std::vector<int32_t>& ids, GapSink sink) const;

  // Whether `text`, which is not empty, starts with a token or is itself the start of one. A
  // word's last letters do not count as that, or a role such as "user" might.
  bool MayStart(std::string_view text) const;

 private:
  const AddedToken* LongestPrefix(std::string_view text) const;

  // A trie, whose root is node 0.
  absl::flat_hash_map<std::pair<size_t, char>, size_t> children_;
  absl::flat_hash_map<size_t, AddedToken> tokens_;
  std::bitset<256> first_bytes_;
};

}  // namespace longleaf
