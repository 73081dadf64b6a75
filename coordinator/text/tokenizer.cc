#include "coordinator/text/tokenizer.h"

#include <malloc.h>
#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "coordinator/text/stream_decoder.h"
#include "coordinator/text/tokenizer_file.h"
#include "coordinator/text/unicode.h"

namespace longleaf {

struct Tokenizer::Parts {
  explicit Parts(TokenizerFile source) : file(std::move(source)) {
    int32_t size = file.bpe.tokens().size();
    for (const auto& [id, token] : file.added) {
      size = std::max(size, id + 1);
      added_ids[token.text] = id;
      AddedToken sought = token;
      if (token.normalized) sought.text = file.normalizer.Apply(token.text);
      (token.normalized ? normalized_tokens : raw_tokens).Add(std::move(sought));
    }
    special.resize(size);
    for (int32_t id = 0; id < size; ++id) {
      const auto added = file.added.find(id);
      const bool is_added = added != file.added.end();
      const std::string_view token = is_added ? added->second.text : file.bpe.tokens()[id];
      special[id] = is_added && added->second.special;
      bytes.Append(file.decoder.Bytes(token, token != file.bpe.tokens()[id]));
      fingerprint = XXH64(token.data(), token.size(), fingerprint);
    }
  }

  TokenizerFile file;
  AddedTokenFinder raw_tokens;
  AddedTokenFinder normalized_tokens;
  absl::flat_hash_map<std::string_view, int32_t> added_ids;
  TokenTable bytes;
  std::vector<bool> special;
  uint64_t fingerprint = 0;
};

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(TokenizerFile file, ReadTokenizerFolder(folder));
  Tokenizer tokenizer(std::make_shared<Parts>(std::move(file)));
  // The JSON tree was several times the size of the tables, and malloc would keep its pages.
  malloc_trim(0);
  return tokenizer;
}

absl::StatusOr<Tokenizer> Tokenizer::Parse(std::string_view json) {
  ASSIGN_OR_RETURN(TokenizerFile file, ParseTokenizerJson(json));
  return Tokenizer(std::make_shared<Parts>(std::move(file)));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       bool add_special_tokens) const {
  if (text.size() > kMaxTextBytes) {
    return InvalidArgument("the text has ", text.size(), " bytes; the limit is ", kMaxTextBytes);
  }
  if (const size_t valid = unicode::ValidPrefix(text); valid < text.size()) {
    return InvalidArgument("the text is not UTF-8 at byte ", valid, "; convert it to UTF-8");
  }
  const TokenizerFile& file = parts_->file;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = file.prefix;
  Bpe::Encoder encoder(file.bpe, ids);
  const auto add_word = [&](std::string_view word) { encoder.AddWord(word); };
  RETURN_IF_ERROR(parts_->raw_tokens.Split(text, ids, [&](std::string_view raw, bool starts_text) {
    return parts_->normalized_tokens.Split(
        file.normalizer.Apply(raw), ids, [&](std::string_view piece, bool starts_raw) {
          return file.pre_tokenizer.ForEachWord(piece, starts_text && starts_raw, add_word);
        });
  }));
  if (add_special_tokens) ids.insert(ids.end(), file.suffix.begin(), file.suffix.end());
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special) const {
  StreamDecoder decoder(*this, skip_special);
  std::string text;
  for (const int32_t id : ids) text += decoder.Add(id);
  text += decoder.Finish();
  return text;
}

std::string_view Tokenizer::TokenBytes(int32_t id) const { return parts_->bytes[id]; }

std::optional<int32_t> Tokenizer::Find(std::string_view token) const {
  const auto added = parts_->added_ids.find(token);
  return added != parts_->added_ids.end() ? added->second : parts_->file.bpe.Find(token);
}

bool Tokenizer::IsSpecial(int32_t id) const {
  return id >= 0 && id < size() && parts_->special[id];
}

bool Tokenizer::drops_leading_space() const { return parts_->file.decoder.drops_leading_space; }

int32_t Tokenizer::size() const { return parts_->bytes.size(); }

uint64_t Tokenizer::Fingerprint() const { return parts_->fingerprint; }

}  // namespace longleaf
