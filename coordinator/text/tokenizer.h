// Text to token ids and back, as a checkpoint's tokenizer.json describes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace longleaf {

// Byte-level BPE, or BPE with byte fallback. Immutable: any thread may call, and copies share
// their tables. A file that needs anything unsupported is refused by name.
class Tokenizer {
 public:
  static constexpr size_t kMaxTextBytes = size_t{128} << 20;

  // Reads tokenizer.json, and tokenizer_config.json and config.json where they exist.
  static absl::StatusOr<Tokenizer> Load(const std::filesystem::path& folder);

  // From the text of a tokenizer.json alone.
  static absl::StatusOr<Tokenizer> Parse(std::string_view json);

  // Special tokens written in the text are recognised, unless they were escaped.
  // `add_special_tokens` also adds those that the tokenizer puts around a text, such as BOS: pass
  // false for a rendered chat template. Fails on invalid UTF-8.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens) const;

  // Marks the special tokens in valid UTF-8, so that Encode takes them as ordinary text wherever in
  // a prompt it ends up. The marks mean nothing to another Tokenizer::Load.
  void Escape(std::string& text) const;

  // Always valid UTF-8: broken characters become U+FFFD. Unknown ids decode to nothing.
  std::string Decode(std::span<const int32_t> ids, bool skip_special) const;

  // What the token stands for inside a text, which may be part of a character. Empty for an
  // unknown id.
  std::string_view TokenBytes(int32_t id) const;

  // The id of a token as tokenizer.json spells it, such as "<|im_end|>".
  std::optional<int32_t> Find(std::string_view token) const;

  bool IsSpecial(int32_t id) const;

  // Whether decoding drops a space at the start of a text, because encoding puts one there.
  bool drops_leading_space() const;

  // One more than the highest id. A model's vocabulary may be larger.
  int32_t size() const;

  // A hash of the map from ids to tokens, the same on every machine.
  uint64_t Fingerprint() const;

 private:
  struct Parts;

  explicit Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace longleaf
