#include "coordinator/text/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "coordinator/text/stop_matcher.h"
#include "coordinator/text/stream_decoder.h"
#include "coordinator/text/text_steps.h"
#include "coordinator/text/unicode.h"

namespace longleaf {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// A byte's id is its value.
enum : int32_t { kSpace = 256, kA, kSpaceA, kBos, kSize };

std::string SmallJson() {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += Cat("\"", FallbackToken(byte), "\":", byte, ",");
  return Cat(R"({
    "added_tokens": [{"id": 259, "content": "<s>", "special": true}],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [259]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [{"type": "Metaspace", "replacement": "▁"},
                                                 {"type": "ByteFallback"}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": ["▁ a"], "vocab": {)",
             bytes, R"("▁": 256, "a": 257, "▁a": 258}}})");
}

Tokenizer Small() { return Tokenizer::Parse(SmallJson()).value(); }

TEST(Tokenizer, ATemplateThatStartsWithBosGetsOne) {
  EXPECT_THAT(Small().Encode("a", true).value(), ElementsAre(kBos, kSpaceA));
  EXPECT_THAT(Small().Encode("<s> a", false).value(), ElementsAre(kBos, kSpaceA));
}

TEST(Tokenizer, IdsWithoutTextDecodeToNothing) {
  const Tokenizer tokenizer = Small();
  EXPECT_EQ(tokenizer.size(), kSize);
  EXPECT_EQ(tokenizer.Decode(std::vector{-1, 0xC3, 319, 0xA9, INT32_MAX}, false), "é");
  EXPECT_EQ(tokenizer.TokenBytes(kSize), "");
  EXPECT_EQ(tokenizer.TokenBytes(kSpaceA), " a");
}

TEST(Tokenizer, FindsTokensByName) {
  EXPECT_EQ(Small().Find("<s>"), kBos);
  EXPECT_EQ(Small().Find("▁a"), kSpaceA);
  EXPECT_EQ(Small().Find("b"), std::nullopt);
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  for (const char* text : {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xED\xA0\x80"}) {
    EXPECT_THAT(Small().Encode(text, false).status().ToString(), HasSubstr("UTF-8 at byte 2"));
  }
}

TEST(Tokenizer, RefusesAWordThatWouldTakeTooMuchMemory) {
  EXPECT_THAT(Small().Encode(std::string(5 << 20, 'a'), false).status().ToString(),
              HasSubstr("a word of over"));
}

TEST(Tokenizer, TheFingerprintFollowsTheVocabularyAlone) {
  const auto fingerprint = [](const char* from, const char* to) {
    return Tokenizer::Parse(absl::StrReplaceAll(SmallJson(), {{from, to}})).value().Fingerprint();
  };
  EXPECT_EQ(fingerprint("first", "never"), Small().Fingerprint());
  EXPECT_NE(fingerprint("<s>", "<b>"), Small().Fingerprint());
  EXPECT_NE(fingerprint(R"(256, "a": 257)", R"(257, "a": 256)"), Small().Fingerprint());
}

TEST(Tokenizer, RandomTextRoundTripsOnManyThreads) {
  const Tokenizer tokenizer = Small();
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&tokenizer, seed] {
      std::mt19937 random(seed);
      for (int trial = 0; trial < 300; ++trial) {
        std::string text = "a";
        for (int i = 0; i < 30; ++i) {
          const char32_t choices[] = {' ', 'a', static_cast<char32_t>(random() % 0x2000), 0x1F600};
          unicode::Append(choices[random() % 4], text);
        }
        ASSERT_EQ(tokenizer.Decode(tokenizer.Encode(text, true).value(), true), text);
      }
    });
  }
}

TEST(StreamDecoder, HoldsBackACutCharacter) {
  StreamDecoder decoder(Small(), true);
  EXPECT_EQ(decoder.Add(0xC3), "");
  EXPECT_EQ(decoder.Add(0xA9), "é");
  EXPECT_EQ(decoder.Add(0xE2), "");
  EXPECT_EQ(decoder.Add(0x82), "");
  EXPECT_EQ(decoder.Finish(), "\uFFFD");
}

TEST(StreamDecoder, KeepsTheSpaceAfterAPrompt) {
  EXPECT_EQ(StreamDecoder(Small(), true).Add(kSpaceA), "a");
  EXPECT_EQ(StreamDecoder(Small(), true, std::vector<int32_t>{kBos}).Add(kSpaceA), "a");
  EXPECT_EQ(StreamDecoder(Small(), true, std::vector<int32_t>{kBos, kA}).Add(kSpaceA), " a");
}

TEST(StreamDecoder, PiecesAreValidAndEqualTheBytesRepairedAtOnce) {
  const Tokenizer tokenizer = Small();
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    StreamDecoder decoder(tokenizer, false, std::vector<int32_t>{kA});
    std::string bytes;
    std::string streamed;
    for (int i = 0; i < 8; ++i) {
      const auto id = static_cast<int32_t>(120 + random() % 150);
      const std::string piece = decoder.Add(id);
      ASSERT_EQ(unicode::ValidPrefix(piece), piece.size());
      streamed += piece;
      bytes += tokenizer.TokenBytes(id);
    }
    std::string whole;
    unicode::AppendRepaired(bytes + ".", whole);
    ASSERT_EQ(streamed + decoder.Finish() + ".", whole);
  }
}

// The longest end of `text` that a stop starts with; only whole stops if `whole`.
size_t Overlap(const std::string& text, const std::vector<std::string>& stops, bool whole) {
  size_t longest = 0;
  for (const std::string& stop : stops) {
    for (size_t size = whole ? stop.size() : 0; size <= stop.size(); ++size) {
      if (text.ends_with(stop.substr(0, size))) longest = std::max(longest, size);
    }
  }
  return longest;
}

TEST(StopMatcher, AgreesWithAPlainSearch) {
  std::mt19937 random(2);
  const auto letters = [&](size_t most) {
    std::string text(random() % (most + 1), 'a');
    for (char& letter : text) letter = "aabc"[random() % 4];
    return text;
  };
  for (int trial = 0; trial < 3000; ++trial) {
    const std::vector<std::string> stops = {letters(7), letters(7), letters(5)};
    StopMatcher matcher(stops);
    std::string seen;
    std::string released;
    size_t hit = 0;
    for (int i = 0; i < 8; ++i) {
      const std::string piece = letters(4);
      released += matcher.Add(piece);
      for (size_t j = 0; j < piece.size() && hit == 0; ++j) {
        hit = Overlap(seen += piece[j], stops, true);
      }
      ASSERT_EQ(matcher.match() ? stops[*matcher.match()].size() : 0, hit);
      ASSERT_EQ(released, seen.substr(0, seen.size() - (hit ? hit : Overlap(seen, stops, false))));
    }
    ASSERT_EQ(released + matcher.Finish(), seen.substr(0, seen.size() - hit));
  }
}

TEST(StopMatcher, ALongNearMatchIsLinear) {
  StopMatcher matcher(std::vector{std::string(1 << 20, 'a') + "b"});
  EXPECT_EQ(matcher.Add(std::string(3 << 20, 'a')).size(), 2U << 20);
  EXPECT_EQ(matcher.Add("b"), "");
  EXPECT_EQ(matcher.match(), 0U);
}

}  // namespace
}  // namespace longleaf
