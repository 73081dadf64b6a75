#include "worker/grammar/matcher.h"

#include <gmock/gmock.h>

#include <random>

#include "tests/worker/engine/test_group.h"

namespace longleaf {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Ids = std::vector<int32_t>;

constexpr std::array kStops = {kTestStop};

std::shared_ptr<const Grammar> Regex(const std::string& pattern) {
  return TestGrammar(R"({"type": "regex", "pattern": ")" + pattern + "\"}");
}

std::shared_ptr<const Grammar> Ebnf(const std::string& rules) {
  return TestGrammar(R"({"type": "grammar", "grammar": ")" + rules + "\"}");
}

const char* const kRecord = R"({"type": "json_schema", "max_whitespace_cnt": 2, "json_schema": {
    "properties": {"key": {"type": "boolean"}, "long_name": {"enum": ["this", "that"]}},
    "required": ["key", "long_name"]}})";

std::string Text(std::span<const int32_t> tokens) {
  std::string text;
  for (const int32_t token : tokens) text += TestTokenTexts()[token];
  return text;
}

Ids Spell(std::string_view text) {
  Ids ids;
  for (const char character : text) ids.push_back(kTestStop - ('~' - character));
  return ids;
}

Ids Allowed(Matcher& matcher, const Ids& path = {}) {
  std::vector<MaskWord> masks = {0};
  const int first = matcher.WriteMask(path, masks);
  Ids allowed;
  for (int32_t token = 0; first >= 0 && token < kTestVocabulary; ++token) {
    if (Allows(&masks[first], token)) allowed.push_back(token);
  }
  return allowed;
}

TEST(Matcher, MasksFollowEachPathInWhateverOrderTheyAreAsked) {
  const std::vector<std::string> language = {"abab], [key", "abba", "ab", "bkey], [a", "key"};
  const auto grammar = Regex(R"(abab\\], \\[key|abba|ab|bkey\\], \\[a|key)");
  const auto expected = [&](const std::string& text) {
    Ids allowed;
    for (int32_t token = 0; token < kTestStop; ++token) {
      const auto goes_on = [&](const std::string& whole) {
        return whole.starts_with(text + TestTokenTexts()[token]);
      };
      if (std::ranges::any_of(language, goes_on)) allowed.push_back(token);
    }
    if (std::ranges::count(language, text) > 0) allowed.push_back(kTestStop);
    return allowed;
  };

  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    Matcher matcher(*grammar, kStops, 0);
    for (Ids output; output.empty() || output.back() != kTestStop;) {
      std::vector<Ids> paths = {{}};
      for (int node = 0; node < 8; ++node) {
        Ids path = paths[random() % paths.size()];
        const Ids allowed = expected(Text(output) + Text(path));
        ASSERT_EQ(Allowed(matcher, path), allowed) << Text(output) << " + " << Text(path);
        // Some children are not allowed, and then neither is anything below them.
        const bool strays = allowed.empty() || random() % 4 == 0;
        const int32_t child = strays ? random() % 5 : allowed[random() % allowed.size()];
        if (child == kTestStop) continue;
        ASSERT_EQ(matcher.Allows(path, child), std::ranges::count(allowed, child) > 0);
        path.push_back(child);
        paths.push_back(path);
      }
      const Ids allowed = expected(Text(output));
      output.push_back(allowed[random() % allowed.size()]);
      ASSERT_EQ(matcher.Accept(output.back()), absl::OkStatus());
    }
  }
}

TEST(Matcher, AStopTokenIsNeverTextAndWaitsForMinTokensIfItCan) {
  Matcher matcher(*Regex("[x~]y?z?"), kStops, 2);
  EXPECT_EQ(Allowed(matcher), Spell("x"));
  EXPECT_EQ(Allowed(matcher, Spell("x")), Spell("yz"));
  EXPECT_EQ(Allowed(matcher, Spell("xy")), Spell("z~"));
  EXPECT_FALSE(matcher.Accept(kTestStop).ok());

  Matcher cornered(*Regex("x"), kStops, 9);
  EXPECT_THAT(Allowed(cornered, Spell("x")), ElementsAre(kTestStop));
}

TEST(Matcher, SuggestsTheLongestTokensUpToTheNextChoice) {
  Matcher matcher(*TestGrammar(kRecord), kStops, 0);
  const auto follow = [&](Ids path) {
    std::string pieces;
    while (const auto suggestion = matcher.Suggest(path)) {
      path.push_back(suggestion->token);
      pieces += TestTokenTexts()[suggestion->token] + (suggestion->forced ? "!" : "?");
    }
    return pieces;
  };
  EXPECT_EQ(follow({}), R"({!"?key!":! ?)");
  EXPECT_EQ(follow(Spell(R"({"key":f)")), R"(a!l!s!e!,? ?"?l!o!n!g!_!n!a!m!e!":! ?"?t!h!)");

  Matcher endless(*Ebnf(R"(root ::= \"key\" root)"), kStops, 0);
  EXPECT_EQ(endless.Suggest({})->token, 4);
}

TEST(Matcher, ASlowPathThatIsNotTakenEndsOnlyTheDrafting) {
  Matcher matcher(
      *Ebnf(R"(root ::= \"xy\" | \"z\" many\nmany ::= many many many | many many | \"z\")"), kStops,
      0);
  Ids path = Spell("z");
  while (matcher.Allows(path, path[0])) path.push_back(path[0]);
  EXPECT_FALSE(matcher.quick());
  EXPECT_EQ(Allowed(matcher, path), Spell("z~"));
  EXPECT_EQ(Allowed(matcher), Spell("xz"));
  EXPECT_EQ(matcher.Accept(Spell("x")[0]), absl::OkStatus());
  EXPECT_EQ(Allowed(matcher), Spell("y"));
}

TEST(Matcher, OneSlowCallIsBrokenOff) {
  const auto grammar = Ebnf(R"(root ::= many\nmany ::= many many many | many many | \"z\")");
  const Ids path(20'000, Spell("z")[0]);  // Hours of parsing.
  for (int choice = 0; choice < 50; ++choice) {
    Matcher matcher(*grammar, kStops, 0);
    std::vector<MaskWord> mask;
    EXPECT_EQ(matcher.WriteMask(path, mask), -1);
    EXPECT_THAT(matcher.Accept(path[0]).ToString(), HasSubstr("too long for each token"));
  }
}

Request Constrained(std::shared_ptr<const Grammar> grammar, int max_tokens) {
  return {.tokens = {1, 2, 3},
          .max_tokens = max_tokens,
          .stop_tokens = {kTestStop},
          .sampling = {.temperature = 1, .seed = 1},
          .grammar = std::move(grammar)};
}

TEST(Constraints, ForcedTokensAreDraftedWithNothingToCopyFrom) {
  const Request request = Constrained(Regex("[0-9]: FORCED-TEXT [0-9]"), 100);
  WorkerOptions options = TinyOptions();
  const Answer plain = TestGroup(options).Generate(request);
  EXPECT_THAT(Text(plain.Ids()), ::testing::MatchesRegex("[0-9]: FORCED-TEXT [0-9]~"));
  EXPECT_EQ(plain.finish, Finish::kStop);

  options.draft = {.kind = DrafterKind::kSuffix, .nodes = 32};
  const Answer drafted = TestGroup(options).Generate(request);
  EXPECT_EQ(drafted, plain);
  EXPECT_GE(drafted.usage.accepted_tokens, 13);
}

TEST(Constraints, ADeadEndOrASlowGrammarEndsOnlyItsOwnSequence) {
  WorkerOptions options = TinyOptions(R"("max_position_embeddings": 4096)");
  options.overlap = true;
  options.max_context = 4096;
  TestGroup group(options);
  const Request sound = Constrained(TestGrammar(kRecord), 100);
  const std::vector<Answer> answers = group.Generate(
      {Constrained(Regex(R"(xy\\u00e9)"), 100), sound,
       Constrained(Ebnf(R"(root ::= many \"\\n\"\nmany ::= many many many | many many | [ -}])"),
                   4000)});
  EXPECT_EQ(Text(answers[0].Ids()), "xy");
  EXPECT_THAT(answers[0].error.ToString(), HasSubstr("no token can continue"));
  EXPECT_EQ(answers[1], group.Generate(sound));
  EXPECT_EQ(answers[1].finish, Finish::kStop);
  EXPECT_THAT(answers[2].error.ToString(), HasSubstr("too long for each token"));
  EXPECT_EQ(group.engine().stats().kv_usage, 0);
}

}  // namespace
}  // namespace longleaf
