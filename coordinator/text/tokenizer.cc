#include "coordinator/text/tokenizer.h"

#include <malloc.h>
#include <xxhash.h>

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "coordinator/text/stream_decoder.h"
#include "coordinator/text/tokenizer_file.h"
#include "coordinator/text/unicode.h"

namespace longleaf {
namespace {

// It goes after a token's first character. Digits pass unchanged through a template's filters and
// a normaliser, and random ones are in nobody's text.
std::string NewEscapeMark() {
  std::random_device random;
  std::uniform_int_distribution<int64_t> twelve_digits(100'000'000'000, 999'999'999'999);
  return Cat("~", twelve_digits(random));
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(TokenizerFile source) : file(std::move(source)) {
    int32_t size = file.bpe.tokens().size();
    for (const auto& [id, token] : file.added) {
      size = std::max(size, id + 1);
      added_ids[token.text] = id;
      if (token.special) special_tokens.Add(token);
      normalizes_special |= token.special && token.normalized;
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
  AddedTokenFinder special_tokens;
  bool normalizes_special = false;
  std::string escape_mark = NewEscapeMark();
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
          std::string unescaped;
          if (piece.find(parts_->escape_mark) != piece.npos) {
            piece = unescaped = absl::StrReplaceAll(AbslView(piece), {{parts_->escape_mark, ""}});
          }
          return file.pre_tokenizer.ForEachWord(piece, starts_text && starts_raw, add_word);
        });
  }));
  if (encoder.overflowed()) {
    return InvalidArgument("the text has a word of over ", Bpe::Encoder::kMaxWordBytes,
                           " bytes; break it with spaces");
  }
  if (add_special_tokens) ids.insert(ids.end(), file.suffix.begin(), file.suffix.end());
  return ids;
}

void Tokenizer::Escape(std::string& text) const {
  if (unicode::ValidPrefix(text) < text.size()) return;  // Encode refuses it.
  for (const auto& step : parts_->file.normalizer.steps) {
    // NFKC, for one, would make a token of its full-width letters.
    const auto* form = std::get_if<unicode::NormalForm>(&step);
    if (form != nullptr && parts_->normalizes_special) text = unicode::Normalize(text, *form);
  }
  // A template may trim the text and join it to another, so half a token at its end is marked too.
  std::string_view rest = text;
  while (!rest.empty() && unicode::IsSpace(unicode::LastChar(rest))) {
    rest.remove_suffix(unicode::LastChar(rest).size());
  }
  std::string escaped;
  size_t copied = 0;
  while (!rest.empty()) {
    const bool marked = parts_->special_tokens.MayStart(rest);
    rest.remove_prefix(unicode::FirstChar(rest).size());
    if (!marked) continue;
    const size_t end = rest.data() - text.data();
    escaped.append(text, copied, end - copied).append(parts_->escape_mark);
    copied = end;
  }
  if (copied > 0) text = std::move(escaped.append(text, copied));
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
