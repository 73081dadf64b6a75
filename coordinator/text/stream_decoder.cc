#include "coordinator/text/stream_decoder.h"

#include <algorithm>
#include <utility>

#include "coordinator/text/unicode.h"

namespace longleaf {

StreamDecoder::StreamDecoder(Tokenizer tokenizer, bool skip_special,
                             std::span<const int32_t> prompt)
    : tokenizer_(std::move(tokenizer)), skip_special_(skip_special) {
  const auto is_blank = [&](int32_t id) { return VisibleBytes(id).empty(); };
  drop_space_ =
      tokenizer_.drops_leading_space() && std::all_of(prompt.begin(), prompt.end(), is_blank);
}

std::string_view StreamDecoder::VisibleBytes(int32_t id) const {
  return skip_special_ && tokenizer_.IsSpecial(id) ? "" : tokenizer_.TokenBytes(id);
}

std::string StreamDecoder::Add(int32_t id) {
  std::string_view bytes = VisibleBytes(id);
  if (bytes.empty()) return "";
  if (std::exchange(drop_space_, false) && bytes.starts_with(' ')) bytes.remove_prefix(1);
  pending_ += bytes;
  std::string text;
  pending_.erase(0, unicode::AppendRepaired(pending_, text));
  return text;
}

std::string StreamDecoder::Finish() {
  return std::string(std::exchange(pending_, {}).empty() ? "" : unicode::kReplacement);
}

}  // namespace longleaf
