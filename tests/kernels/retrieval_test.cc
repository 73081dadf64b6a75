// Selection and retrieval attention against the definition and against InfLLM's own code.
#include <algorithm>
#include <cstring>

#include "base/json.h"
#include "tests/kernels/kv_rig.h"

// The file goes into the binary, which also runs far from the sources.
asm(".pushsection .rodata\ninfllm_golden: .incbin \"" LONGLEAF_INFLLM_GOLDEN "\"\n.popsection");
extern "C" const char infllm_golden[];

namespace longleaf {
namespace {

using RetrievalTest = BackendTest;
using Blocks = std::vector<int32_t>;

// data/README.md describes the file.
class Golden {
 public:
  Golden() {
    std::memcpy(&header_bytes_, infllm_golden, sizeof header_bytes_);
    header_ = Must(ParseJson({infllm_golden + sizeof header_bytes_, header_bytes_}));
    const Json settings = Must(ParseJson(header_["__metadata__"]["settings"].get<std::string>()));
    const std::vector<int> shape = header_["q"]["shape"];
    model = {.rule = {settings["block"], settings["window"], Selector::kRepresentatives,
                      FarPositions::kFixed, settings["sinks"], settings["top_k"],
                      settings["representatives"]},
             .head_size = shape[3],
             .group_heads = shape[1],
             .layer_heads = {shape[0]}};
    tokens.resize(shape[2]);
    results.resize(shape[2]);
    for (int t = 0; t < shape[2]; ++t) {
      for (const char* name : {"q", "k", "v"}) Append(name, t, tokens[t]);
      Append("out", t, results[t].output);
      Blocks lists;
      Append("retrieved", t, lists);
      for (auto list = lists.begin(); list != lists.end(); list += model.rule.retrieve) {
        std::erase(results[t].blocks.emplace_back(list, list + model.rule.retrieve), -1);
      }
    }
  }

  AttentionModel model;
  std::vector<Token> tokens;
  std::vector<Attended> results;

 private:
  // A token's part of a tensor whose last two dimensions are tokens and channels.
  template <class T>
  void Append(const char* name, int t, std::vector<T>& to) {
    const size_t width = header_[name]["shape"].back();
    const std::vector<size_t> offsets = header_[name]["data_offsets"];
    const size_t bytes = width * sizeof(T);
    for (size_t at = offsets[0] + t * bytes; at < offsets[1]; at += tokens.size() * bytes) {
      to.resize(to.size() + width);
      std::memcpy(&to[to.size() - width], &infllm_golden[sizeof header_bytes_ + header_bytes_ + at],
                  bytes);
    }
  }

  uint64_t header_bytes_ = 0;
  Json header_;
};

TEST(RetrievalDefinitionTest, ReproducesInfLlm) {
  const Golden golden;
  const auto results = AttendByDefinition(golden.model, golden.tokens);
  EXPECT_EQ(ShareOfEqualLists(results, golden.results), 1);
  EXPECT_LT(LargestDifference(results, golden.results), 1e-5);
}

TEST_P(RetrievalTest, ReproducesInfLlm) {
  const Golden golden;
  KvRig rig(bench(), type(), golden.model,
            {.eviction = Eviction::kEarly, .cache_lines = 4, .reads_blocks = true});
  auto results = rig.Feed(rig.Open(), golden.tokens);
  EXPECT_GE(ShareOfEqualLists(results, golden.results), LeastShareOfEqualLists(type()));
  for (size_t t = 0; t < results.size(); ++t) {
    if (results[t].blocks != golden.results[t].blocks) continue;
    EXPECT_LT(LargestDifference({&results[t], 1}, {&golden.results[t], 1}),
              AttentionTolerance(type()))
        << "token " << t;
  }
}

TEST_P(RetrievalTest, MatchesTheDefinition) {
  const auto rules = RetrievalRules();
  using enum Selector;
  const AttentionModel models[] = {
      {.rule = rules[0].rule, .layer_heads = {1, 2}, .rotated = 24, .rotary_gain = 1.1F},
      {.rule = rules[1].rule, .head_size = 128, .group_heads = 3, .layer_heads = {1}},
      {.rule = rules[2].rule, .head_size = 128, .layer_heads = {1}, .rotated = 128, .norms = true},
      {.rule = rules[3].rule, .group_heads = 19, .layer_heads = {1}},
      {.rule = rules[4].rule, .group_heads = 5, .layer_heads = {1}, .rotary_gain = 1.1F},
      {.rule = {32, 32, kSketch, FarPositions::kTrue, 0, 2}, .head_size = 128, .layer_heads = {1}},
      {.rule = {80, 80, kRepresentatives, FarPositions::kFixed, 0, 1, 4}, .layer_heads = {1}},
      {.rule = rules[0].rule, .int8 = true, .head_size = 128, .layer_heads = {1}},
      {.rule = rules[3].rule, .int8 = true, .layer_heads = {1}},
      {.rule = rules[4].rule, .int8 = true, .layer_heads = {1}, .rotary_gain = 1.1F}};
  for (const AttentionModel& model : models) {
    SCOPED_TRACE(testing::Message() << "model " << &model - models);
    const auto tokens = RandomTokens(random_, model, model.rule.block > 16 ? 330 : 180);
    ExpectTheDefinition(bench(), type(), model, tokens);
  }
}

// A budget this large also makes a GPU take the rows in several waves.
TEST_P(RetrievalTest, IsDenseAttentionWhileTheContextFitsTheBudget) {
  AttentionModel model = {.rule = {16, 48, Selector::kBounds, FarPositions::kTrue, 16, 8192},
                          .group_heads = 4};
  const auto tokens = RandomTokens(random_, model, 130);
  KvRig rig(bench(), type(), model,
            {.eviction = Eviction::kWhenSealed, .cache_lines = 1, .max_rows = 64});
  const auto results = rig.Feed(rig.Open(), tokens);
  model.rule = {};
  EXPECT_LT(LargestDifference(results, AttendByDefinition(model, tokens)),
            AttentionTolerance(type()));
}

// A GPU then has room for the scores of only a few rows at a time.
TEST_P(RetrievalTest, TheLimitOnTheContextChangesNoBit) {
  const AttentionModel model = {.rule = RetrievalRules()[3].rule, .group_heads = 7};
  const auto tokens = RandomTokens(random_, model, 130);
  KvRig usual(bench(), type(), model);
  KvRig vast(bench(), type(), model, {.max_context = 1 << 23});
  EXPECT_TRUE(Identical(usual.Feed(usual.Open(), tokens), vast.Feed(vast.Open(), tokens)));
}

TEST_P(RetrievalTest, TiesGoToTheLowerBlock) {
  for (auto [name, rule, int8] : RetrievalRules()) {
    SCOPED_TRACE(name);
    const AttentionModel model = {.rule = rule, .int8 = int8, .layer_heads = {1}, .rotated = 0};
    const std::vector<Token> tokens(130, RandomTokens(random_, model, 1).front());
    KvRig rig(bench(), type(), model, {.reads_blocks = true});
    Blocks lowest = {0, 1, 2};
    lowest.resize(rule.retrieve);
    EXPECT_EQ(rig.Feed(rig.Open(), tokens).back().blocks[0], lowest);
  }
}

// Each KV head has its own needle. All other blocks are alike, so the lowest of them come next.
TEST_P(RetrievalTest, EachGroupFindsItsNeedleAmongManyKeys) {
  const AttentionModel model = {.rule = {16, 16, Selector::kBounds, FarPositions::kFixed, 0, 3},
                                .rotated = 32};
  const auto hay = RandomTokens(random_, model, 16);
  KvRig rig(bench(), type(), model, {.max_context = 1 << 18, .reads_blocks = true});
  const int sequence = rig.Open();
  Token question = hay[0];
  rig.Load(sequence, hay);
  for (const int slice : {0, 1}) {
    rig.Repeat(sequence, 0, slice == 0 ? 4 : 8200);
    std::vector<Token> page = hay;
    page[7][model.Key(slice) + 50] = 32;
    std::fill_n(&page[7][model.Value(slice)], model.head_size, 2 + slice);
    rig.Load(sequence, page);
    for (const int head : {0, 1}) question[model.Query(slice, head) + 50] = 8;
  }
  rig.Load(sequence, hay);

  const Attended answer = rig.Feed(sequence, {&question, 1}).front();
  EXPECT_EQ(answer.blocks, (std::vector<Blocks>{{0, 1, 5}, {0, 1, 8206}}));
  EXPECT_NEAR(answer.output.front(), 2, AttentionTolerance(type()));
  EXPECT_NEAR(answer.output.back(), 3, AttentionTolerance(type()));
}

INSTANTIATE_FOR_BACKENDS(RetrievalTest);

}  // namespace
}  // namespace longleaf
