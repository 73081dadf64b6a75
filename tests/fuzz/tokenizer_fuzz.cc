// The input is a tokenizer.json on one line, then a text. An input of one line is a text for a
// small tokenizer with byte fallback. Seeds are in tokenizer_seeds/.
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/check.h"
#include "coordinator/text/stop_matcher.h"
#include "coordinator/text/tokenizer.h"
#include "coordinator/text/unicode.h"

namespace longleaf {
namespace {

constexpr std::string_view kSmallTokenizer = R"({
  "added_tokens": [{"id": 9, "content": "<s>", "special": true, "lstrip": true, "rstrip": true},
                   {"id": 11, "content": "b a", "single_word": true, "normalized": true}],
  "normalizer": {"type": "NFKC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits"},
      {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}]},
  "decoder": {"type": "Sequence", "decoders": [{"type": "Metaspace", "replacement": "▁"},
                                               {"type": "ByteFallback"}]},
  "model": {"type": "BPE", "byte_fallback": true, "unk_token": "?", "fuse_unk": true,
      "vocab": {"?": 0, "a": 1, "b": 2, "▁": 3, "ab": 4, "▁ab": 5, "b▁": 6, "<0xC3>": 7, "<0xA9>": 8},
      "merges": ["a b", ["▁", "ab"], "b ▁"]}})";

void CheckDecoding(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  const std::string text = tokenizer.Decode(ids, /*skip_special=*/ids.size() % 2 == 0);
  LONGLEAF_CHECK(unicode::ValidPrefix(text) == text.size());
}

void CheckStop(std::string_view text) {
  const std::string stop(text.substr(text.size() / 2, 3));
  if (stop.empty()) return;
  LONGLEAF_CHECK(StopMatcher({&stop, 1}).Add(text) == text.substr(0, text.find(stop)));
}

void Exercise(const Tokenizer& tokenizer, std::string_view text) {
  const auto ids = tokenizer.Encode(text.substr(0, unicode::ValidPrefix(text)), true);
  if (ids.ok()) CheckDecoding(tokenizer, *ids);
  CheckDecoding(tokenizer, {text.begin(), text.end()});
  CheckStop(text);
}

}  // namespace
}  // namespace longleaf

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using longleaf::Tokenizer;
  static const Tokenizer small = Tokenizer::Parse(longleaf::kSmallTokenizer).value();
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t line_end = input.find('\n');
  if (line_end == std::string_view::npos) {
    longleaf::Exercise(small, input);
  } else if (const auto tokenizer = Tokenizer::Parse(input.substr(0, line_end)); tokenizer.ok()) {
    longleaf::Exercise(*tokenizer, input.substr(line_end + 1));
  }
  return 0;
}
