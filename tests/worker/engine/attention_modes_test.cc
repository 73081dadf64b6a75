// Attention for each request, and what skimming reads again. equivalence_test.cc has the rest.
#include <gmock/gmock.h>

#include "base/status.h"
#include "tests/worker/engine/test_group.h"

namespace longleaf {
namespace {

using ::testing::HasSubstr;
using enum AttentionMode;

constexpr int kTrained = 128;
constexpr int kTail = 20;

WorkerOptions Offering(AttentionMode mode, const std::vector<AttentionMode>& modes) {
  WorkerOptions options = TinyOptions(Cat(R"("max_position_embeddings": )", kTrained));
  options.max_context = 1024;
  options.host_kv = 128 * kTinyPageBytes;
  options.attention = {mode, 16, 16, 32, 2};
  options.attention.modes = modes;
  if (mode == kSkim) options.attention.skim_tail = kTail;
  return options;
}

Request Ask(std::vector<int32_t> tokens, int question, AttentionChoice attention = {}) {
  std::ranges::copy(RandomTokens(question, question), std::back_inserter(tokens));
  return {.tokens = tokens, .max_tokens = 6, .logprobs = 1, .attention = attention};
}

TEST(AttentionModes, EachAnswersAsAGroupThatOffersNoOther) {
  const std::vector<int32_t> document = RandomTokens(110, 1);
  TestGroup mixed(Offering(kSkim, {kDense, kRetrieval}));
  const std::vector<Answer> answers = mixed.Generate(
      {Ask(document, 5, {kDense}), Ask(document, 5, {kRetrieval}), Ask(document, 5)});

  WorkerOptions dense = TinyOptions(Cat(R"("max_position_embeddings": )", kTrained));
  dense.attention.block = 64;
  EXPECT_EQ(answers[0], TestGroup(dense).Generate(Ask(document, 5)));
  EXPECT_EQ(answers[1], TestGroup(Offering(kRetrieval, {kRetrieval})).Generate(Ask(document, 5)));
  EXPECT_EQ(answers[2], TestGroup(Offering(kSkim, {kSkim})).Generate(Ask(document, 5)));
  EXPECT_NE(answers[0], answers[1]);
  EXPECT_NE(answers[1], answers[2]);
  for (const Answer& answer : answers) EXPECT_EQ(answer.usage.cached_tokens, 0);
}

TEST(AttentionModes, RefusesWhatTheGroupOrTheModelCannotDo) {
  TestGroup group(Offering(kRetrieval, {kDense}));
  const std::vector<int32_t> document = RandomTokens(kTrained, 1);
  EXPECT_THAT(group.Generate(Ask(document, 1, {kSkim})).error.ToString(),
              HasSubstr("--attention-modes"));
  EXPECT_THAT(group.Generate(Ask(document, 1, {kDense})).error.ToString(), HasSubstr("holds 128"));
  EXPECT_EQ(group.Generate(Ask(document, 1)).tokens.size(), 6);
}

TEST(AttentionModes, ASecondQuestionReadsOnlyTheTailAgain) {
  const std::vector<int32_t> document = RandomTokens(800, 1);
  const WorkerOptions options = Offering(kSkim, {});
  TestGroup group(options);
  group.Generate(Ask(document, 7));
  const Answer second = group.Generate(Ask(document, 9));
  EXPECT_EQ(second.usage.cached_tokens, (807 - kTail) / 16 * 16);
  EXPECT_EQ(second, TestGroup(options).Generate(Ask(document, 9)));
}

TEST(AttentionModes, AStoredDocumentIsSkimmedWholeWithoutTouchingTheHost) {
  const std::vector<int32_t> document = RandomTokens(800, 1);
  WorkerOptions options = Offering(kSkim, {});
  options.device_kv = 24 * kTinyPageBytes;
  TestGroup group(options);
  group.Generate({.tokens = document, .keep = true});
  EXPECT_EQ(group.engine().Find({document}).tokens, 800);
  EXPECT_EQ(group.engine().Find({document, "", {kRetrieval}}).tokens, 0);
  EXPECT_EQ(group.engine().stats().fetch_misses, 0);

  const Answer answer = group.Generate(Ask(document, kTail));
  EXPECT_EQ(answer.usage.cached_tokens, 800);
  EXPECT_GT(group.engine().stats().fetch_misses, 0);
  EXPECT_EQ(answer, TestGroup(options).Generate(Ask(document, kTail)));
}

}  // namespace
}  // namespace longleaf
