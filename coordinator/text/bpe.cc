#include "coordinator/text/bpe.h"

#include <algorithm>
#include <functional>

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "coordinator/text/text_steps.h"
#include "coordinator/text/unicode.h"

namespace longleaf {
namespace {

constexpr size_t kMaxRememberedWords = 1 << 16;
constexpr size_t kMaxRememberedBytes = 64;

uint64_t PairKey(uint32_t left, uint32_t right) { return uint64_t{left} << 32 | right; }

}  // namespace

Bpe::Bpe(TokenTable tokens, const Options& options)
    : tokens_(std::move(tokens)),
      fuse_unknown_(options.fuse_unknown),
      ignore_merges_(options.ignore_merges) {
  ids_.reserve(tokens_.size());
  merges_.reserve(tokens_.size());
  short_char_ids_.fill(kNone);
  for (int32_t id = 0; id < tokens_.size(); ++id) {
    const std::string_view token = tokens_[id];
    if (token.empty()) continue;
    ids_[token] = id;
    if (token.size() <= 2 && unicode::FirstChar(token) == token) {
      short_char_ids_[unicode::CodePoint(token)] = id;
    }
  }
  for (int byte = 0; byte < 256; ++byte) {
    fallback_ids_[byte] = options.byte_fallback ? Find(FallbackToken(byte)).value_or(kNone) : kNone;
  }
  unknown_ = Find(options.unknown).value_or(kNone);
}

absl::Status Bpe::AddMerge(std::string_view left, std::string_view right) {
  const std::string sum = Cat(left, right);
  const std::optional<int32_t> left_id = Find(left);
  const std::optional<int32_t> right_id = Find(right);
  const std::optional<int32_t> id = Find(sum);
  if (!left_id || !right_id || !id) {
    return InvalidArgument("merge ", next_rank_, " (\"", absl::Utf8SafeCEscape(sum),
                           "\") needs a token that is not in the vocabulary");
  }
  merges_[PairKey(*left_id, *right_id)] = {next_rank_++, *id};
  if (right.starts_with(kMetaspace)) {
    merges_with_space_.insert(unicode::CodePoint(unicode::LastChar(left)));
  }
  return absl::OkStatus();
}

std::optional<int32_t> Bpe::Find(std::string_view token) const {
  const auto entry = ids_.find(token);
  return entry == ids_.end() ? std::nullopt : std::optional(entry->second);
}

int32_t Bpe::CharId(std::string_view character) const {
  return character.size() <= 2 ? short_char_ids_[unicode::CodePoint(character)]
                               : Find(character).value_or(kNone);
}

const Bpe::Merge* Bpe::FindMerge(int32_t left, int32_t right) const {
  const auto entry = merges_.find(PairKey(left, right));
  return entry == merges_.end() ? nullptr : &entry->second;
}

// To a SentencePiece model the whole prompt is one word. Cutting it at spaces that no merge can
// cross gives the same tokens, from parts that fit the processor's cache and that repeat.
size_t Bpe::IndependentPrefix(std::string_view word) const {
  for (size_t at = word.find(kMetaspace, 1); at != std::string_view::npos;
       at = word.find(kMetaspace, at + 1)) {
    if (CharId(kMetaspace) == kNone) break;
    const std::string_view before = unicode::LastChar(word.substr(0, at));
    if (CharId(before) != kNone && !merges_with_space_.contains(unicode::CodePoint(before))) {
      return at;
    }
  }
  return word.size();
}

void Bpe::Encoder::AddWord(std::string_view word) {
  if (const auto id = bpe_.ignore_merges_ ? bpe_.Find(word) : std::nullopt) {
    ids_.push_back(*id);
    return;
  }
  while (!word.empty()) {
    const size_t size = bpe_.IndependentPrefix(word);
    overflowed_ |= size > kMaxWordBytes;
    if (overflowed_) return;
    AddPart(word.substr(0, size));
    word.remove_prefix(size);
  }
}

void Bpe::Encoder::AddPart(std::string_view part) {
  if (const auto entry = seen_.find(AbslView(part)); entry != seen_.end()) {
    for (size_t i = entry->second.first; i < entry->second.second; ++i) ids_.push_back(ids_[i]);
    return;
  }
  Spell(part);
  MergeAll();
  const size_t begin = ids_.size();
  for (const Symbol& symbol : symbols_) {
    if (symbol.id != kNone) ids_.push_back(symbol.id);
  }
  if (part.size() <= kMaxRememberedBytes && seen_.size() < kMaxRememberedWords) {
    seen_.try_emplace(std::string(part), begin, ids_.size());
  }
}

void Bpe::Encoder::Spell(std::string_view part) {
  symbols_.clear();
  symbols_.reserve(part.size());
  const auto push = [&](int32_t id) {
    const auto position = static_cast<int32_t>(symbols_.size());
    symbols_.push_back({id, position - 1, position + 1});
  };
  const auto has_fallback = [&](uint8_t byte) { return bpe_.fallback_ids_[byte] != kNone; };
  bool after_unknown = false;
  while (!part.empty()) {
    const std::string_view character = unicode::FirstChar(part);
    part.remove_prefix(character.size());
    const bool fuse = std::exchange(after_unknown, false) && bpe_.fuse_unknown_;
    if (const int32_t id = bpe_.CharId(character); id != kNone) {
      push(id);
    } else if (std::all_of(character.begin(), character.end(), has_fallback)) {
      for (const char byte : character) push(bpe_.fallback_ids_[static_cast<uint8_t>(byte)]);
    } else if (bpe_.unknown_ != kNone) {
      if (!fuse) push(bpe_.unknown_);
      after_unknown = true;
    }
  }
  if (!symbols_.empty()) symbols_.back().next = kNone;
}

void Bpe::Encoder::QueueMerge(int32_t position) {
  if (position == kNone || symbols_[position].next == kNone) return;
  const Symbol& left = symbols_[position];
  if (const Merge* merge = bpe_.FindMerge(left.id, symbols_[left.next].id)) {
    queue_.emplace_back(merge->rank, position);
    std::push_heap(queue_.begin(), queue_.end(), std::greater());
  }
}

void Bpe::Encoder::MergeAll() {
  for (int32_t position = 0; position < std::ssize(symbols_); ++position) QueueMerge(position);
  while (!queue_.empty()) {
    std::pop_heap(queue_.begin(), queue_.end(), std::greater());
    const auto [rank, position] = queue_.back();
    queue_.pop_back();
    Symbol& left = symbols_[position];
    if (left.id == kNone || left.next == kNone) continue;
    Symbol& right = symbols_[left.next];
    const Merge* merge = bpe_.FindMerge(left.id, right.id);
    if (merge == nullptr || merge->rank != rank) continue;  // One side has grown since.
    left.id = merge->id;
    left.next = right.next;
    right.id = kNone;
    if (left.next != kNone) symbols_[left.next].previous = position;
    QueueMerge(left.previous);
    QueueMerge(position);
  }
}

}  // namespace longleaf
