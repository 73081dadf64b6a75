#include "coordinator/text/added_tokens.h"

#include "base/status.h"
#include "coordinator/text/unicode.h"

namespace longleaf {
namespace {

bool InsideWord(std::string_view before, std::string_view after) {
  return (!before.empty() && unicode::IsWordChar(unicode::LastChar(before))) ||
         (!after.empty() && unicode::IsWordChar(unicode::FirstChar(after)));
}

std::string_view TrimStart(std::string_view text) {
  while (!text.empty() && unicode::IsSpace(unicode::FirstChar(text))) {
    text.remove_prefix(unicode::FirstChar(text).size());
  }
  return text;
}

std::string_view TrimEnd(std::string_view text) {
  while (!text.empty() && unicode::IsSpace(unicode::LastChar(text))) {
    text.remove_suffix(unicode::LastChar(text).size());
  }
  return text;
}

}  // namespace

void AddedTokenFinder::Add(AddedToken token) {
  if (token.text.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.text[0]));
  size_t node = 0;
  for (const char byte : token.text) {
    node = children_.try_emplace({node, byte}, children_.size() + 1).first->second;
  }
  tokens_.insert_or_assign(node, std::move(token));
}

const AddedToken* AddedTokenFinder::LongestPrefix(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  size_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find({node, byte});
    if (child == children_.end()) break;
    node = child->second;
    if (const auto token = tokens_.find(node); token != tokens_.end()) longest = &token->second;
  }
  return longest;
}

bool AddedTokenFinder::MayStart(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return false;
  size_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find({node, byte});
    if (child == children_.end()) return false;
    node = child->second;
    if (tokens_.contains(node)) return true;
  }
  return !unicode::IsWordChar(unicode::FirstChar(text));
}

absl::Status AddedTokenFinder::Split(std::string_view text, std::vector<int32_t>& ids,
                                     GapSink sink) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = LongestPrefix(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    const size_t begin = std::exchange(at, at + token->text.size());
    if (token->single_word && InsideWord(text.substr(0, begin), text.substr(at))) continue;
    std::string_view gap = text.substr(done, begin - done);
    if (token->lstrip) gap = TrimEnd(gap);
    if (!gap.empty()) RETURN_IF_ERROR(sink(gap, done == 0));
    ids.push_back(token->id);
    if (token->rstrip) at = text.size() - TrimStart(text.substr(at)).size();
    done = at;
  }
  return done < text.size() ? sink(text.substr(done), done == 0) : absl::OkStatus();
}

}  // namespace longleaf
