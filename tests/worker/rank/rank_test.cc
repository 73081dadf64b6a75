#include <gmock/gmock.h>

#include "tests/worker/engine/test_group.h"
#include "worker/engine/read_policy.h"

namespace longleaf {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using enum AttentionMode;

std::string Refusal(const std::function<void(WorkerOptions&)>& change, const char* config = "") {
  WorkerOptions options = TinyOptions(config);
  change(options);
  return SettleOptions(options, false).status().ToString();
}

std::string ConfigRefusal(const char* config) {
  return Refusal([](WorkerOptions& /*options*/) {}, config);
}

TEST(SettleOptions, NamesWhatIsWrongWithAConfig) {
  EXPECT_THAT(ConfigRefusal(R"("model_type": "mamba")"), HasSubstr("'mamba' is not supported"));
  EXPECT_THAT(ConfigRefusal(R"("rope_scaling": {"type": "longrope"})"), HasSubstr("'longrope'"));
  EXPECT_THAT(ConfigRefusal(R"("quantization_config": {"quant_method": "gptq"})"),
              HasSubstr("gptq"));
  EXPECT_THAT(ConfigRefusal(R"("hidden_size": "64")"), HasSubstr("hidden_size must be"));
  EXPECT_THAT(ConfigRefusal(R"("num_key_value_heads": 4)"), HasSubstr("a multiple"));
  EXPECT_THAT(ConfigRefusal(R"("head_dim": 96)"), HasSubstr("heads of size 96"));
}

TEST(SettleOptions, GivesValuesThatWouldWork) {
  EXPECT_THAT(Refusal([](WorkerOptions& o) { o.attention.block = 20; }), HasSubstr("try 32"));
  EXPECT_THAT(Refusal([](WorkerOptions& o) { o.attention.window = 64; }),
              HasSubstr("--attention retrieval"));
  EXPECT_THAT(Refusal([](WorkerOptions& o) { o.attention = {kRetrieval, 16, 16, 40}; }),
              HasSubstr("try 48"));
  EXPECT_THAT(Refusal([](WorkerOptions& o) { o.max_context = 5000; }),
              HasSubstr("--far-positions scaled"));
  EXPECT_EQ(Refusal([](WorkerOptions& o) {
              o.max_context = 5000;
              o.attention.mode = kRetrieval;
            }),
            "OK");
}

longleaf::Setup Settle(const AttentionOptions& attention, std::optional<int> max_context = {}) {
  WorkerOptions options = TinyOptions(R"("max_position_embeddings": 8192)");
  options.attention = attention;
  options.max_context = max_context;
  options.step_tokens.reset();
  return *SettleOptions(options, false);
}

TEST(SettleOptions, OffersTheModesThatWereNamed) {
  EXPECT_THAT(Settle({}).modes, ElementsAre(kDense));
  EXPECT_THAT(Settle({kSkim}).modes, ElementsAre(kSkim, kRetrieval));
  EXPECT_THAT(Settle({.mode = kRetrieval, .modes = {kRetrieval}}).modes, ElementsAre(kRetrieval));
  EXPECT_THAT(Settle({.modes = {kSkim, kDense}}).modes, ElementsAre(kDense, kSkim));
  EXPECT_THAT(Settle({.mode = kRetrieval, .selector = Selector::kRepresentatives}).modes,
              ElementsAre(kRetrieval));
  EXPECT_EQ(Settle({kSkim}).rules[0].skim_window, 4096);
  EXPECT_EQ(Settle({.modes = {kSkim}}, 1 << 20).ContextFor(kDense), 8192);

  EXPECT_THAT(Refusal([](WorkerOptions& o) { o.attention.skim_tail = 64; }),
              HasSubstr("--attention skim"));
  EXPECT_THAT(Refusal([](WorkerOptions& o) { o.attention = {.mode = kSkim, .skim_window = 2000}; }),
              HasSubstr("--skim-window is 2000; it must be from 32 to 1024"));
  EXPECT_THAT(Refusal([](WorkerOptions& o) {
                o.attention = {.mode = kSkim, .selector = Selector::kRepresentatives};
              }),
              HasSubstr("use sketch or bounds"));
}

TEST(SettleOptions, FarDistancesEndAtHalfTheTrainedLength) {
  const auto scale = [](int context) { return Settle({kRetrieval}, context).rules[0].far_scale; };
  EXPECT_EQ(scale(8192), 1);
  EXPECT_EQ(scale(8193), 4);
  EXPECT_EQ(scale(32 << 10), 16);
  EXPECT_EQ(scale(50'000), 16);
  EXPECT_EQ(scale(64 << 10), 32);
  EXPECT_EQ(Settle({.mode = kRetrieval, .far_scale = 9}, 64 << 10).rules[0].far_scale, 9);
}

TEST(ReadPolicy, TheTailCoversTheQuestionAndTheSinksTheOpening) {
  const longleaf::Setup setup = Settle({kSkim});
  const auto plan = [&](int opening, int question) {
    const ReadPlan read = *PlanRead(setup, {{}, opening, question}, 10'000);
    return std::pair(read.rule.sinks, read.skim_end);
  };
  EXPECT_EQ(plan(0, 0), std::pair(32, 10'000 - 256));
  EXPECT_EQ(plan(33, 700), std::pair(64, 10'000 - 700));
  EXPECT_EQ(plan(4096, 4096), std::pair(4096, 10'000 - 4096));
  EXPECT_EQ(plan(4097, 4097), plan(0, 0));
  EXPECT_THAT(PlanRead(setup, {kDense}, 10).status().ToString(), HasSubstr("--attention-modes"));
}

TEST(SettleOptions, LongStepsTakeAnEighthOfTheFreeMemory) {
  longleaf::Setup setup = Settle({kRetrieval}, 1 << 20);
  EXPECT_EQ(setup.MostRows(), 32 << 10);
  setup.FitLongSteps(8 * 5000 * Model::RowBytes(setup.spec, setup.type));
  EXPECT_EQ(setup.MostRows(), 4096);
  setup.FitLongSteps(0);
  EXPECT_EQ(setup.MostRows(), setup.step_tokens);
  EXPECT_EQ(Settle({}).MostRows(), 512);
}

TEST(MemoryPlan, StaysWithinItsBudgetAndServesTheFullContextByDefault) {
  for (const Selector selector :
       {Selector::kSketch, Selector::kBounds, Selector::kRepresentatives}) {
    WorkerOptions options = TinyOptions();
    options.attention = {.mode = kRetrieval, .selector = selector};
    options.max_context = 1 << 20;
    options.device_kv = options.host_kv = std::nullopt;
    const longleaf::Setup setup = *SettleOptions(options, false);
    const KvShape shape = setup.LayoutOf(0).shapes[0];
    const KvBudget standard = ChooseBudget(setup, options, {64L << 30, 64L << 30});
    for (const KvBudget budget : {standard, {1 << 20, 1 << 30}, {1 << 30, 1 << 20}}) {
      const MemoryPlan plan = *PlanMemory(setup, budget, 256);
      const KvCapacity capacity = plan.CapacityOf(0);
      EXPECT_LE(capacity.device_pages * shape.DevicePageBytes() +
                    capacity.cache_lines * shape.HostPageBytes() +
                    capacity.page_ids * shape.SummaryBytes() * shape.slices +
                    capacity.states * shape.StateBytes(),
                budget.device);
      EXPECT_LE(capacity.host_pages * shape.HostPageBytes(), budget.host);
    }
    const MemoryPlan plan = *PlanMemory(setup, standard, 256);
    for (const AttentionMode mode : setup.modes) {
      const ReadRule read = {mode, mode == kSkim ? kMaxSkimSinks : 0};
      EXPECT_GE(LongestSequence(plan.pools, plan.page_ids, read), 1 << 20);
    }
  }
}

TEST(MemoryPlan, HasRoomForEveryModeBesideSlidingLayersByDefault) {
  WorkerOptions options = TinyOptions(
      R"("use_sliding_window": true, "sliding_window": 512, "num_hidden_layers": 26,
         "max_window_layers": 4, "max_position_embeddings": 32768)");
  options.device_kv = options.host_kv = std::nullopt;
  for (const std::vector<AttentionMode>& modes : {std::vector{kSkim}, {kSkim, kDense}}) {
    options.attention = {.mode = kRetrieval, .modes = modes};
    const longleaf::Setup setup = *SettleOptions(options, false);
    const MemoryPlan plan =
        *PlanMemory(setup, ChooseBudget(setup, options, {64L << 30, 64L << 30}), 256);
    for (const AttentionMode mode : setup.modes) {
      const ReadRule read = {mode, mode == kSkim ? kMaxSkimSinks : 0};
      EXPECT_GE(LongestSequence(plan.pools, plan.page_ids, read), 32768);
    }
  }
}

WorkerOptions IndexedOptions(const std::string& second_layer) {
  WorkerOptions options = TinyOptions(
      R"("model_type": "minimax_m3_vl_text", "num_attention_heads": 8, "num_key_value_heads": 4,
         "index_head_dim": 64, "max_position_embeddings": 65536,
         "layer_types": ["indexed_attention", ")" +
      second_layer + "\"]");
  options.attention = {};
  options.device_kv = options.host_kv = std::nullopt;
  return options;
}

TEST(MemoryPlan, KeepsUnderAThirdOfIndexedLayersOnTheDeviceByDefault) {
  const WorkerOptions options = IndexedOptions("indexed_attention");
  const longleaf::Setup setup = *SettleOptions(options, false);
  const MemoryPlan plan =
      *PlanMemory(setup, ChooseBudget(setup, options, {64L << 30, 64L << 30}), 256);
  const KvShape shape = setup.LayoutOf(0).shapes[0];
  const int pages = plan.pools[0].Pages(setup.max_context);
  EXPECT_GE(plan.page_ids, pages);
  EXPECT_LT((plan.pools[0].device_pages + plan.cache_lines[0]) * shape.HostPageBytes() +
                pages * shape.PageSummaryBytes(),
            pages * shape.HostPageBytes() / 3);
}

TEST(MemoryPlan, GivesIndexedLayersTheirShareOfTheDeviceWhenThereIsNoHostTier) {
  const longleaf::Setup setup = *SettleOptions(IndexedOptions("full_attention"), false);
  const int64_t token_bytes = (2 * 4 * 2 + 1) * 64 * 2;
  const MemoryPlan plan = *PlanMemory(setup, {10'000 * token_bytes, 0}, 256);
  EXPECT_GT(LongestSequence(plan.pools, plan.page_ids, {}), 7'500);
}

TEST(StepPlan, AFollowerRefusesWhatItCannotRun) {
  const longleaf::Setup setup = *SettleOptions(TinyOptions(), false);
  const MemoryPlan memory = *PlanMemory(setup, {4 * kTinyPageBytes, 0}, 1);
  StepPlan plan{.pools = {{.table_edits = {{0, {0, 3, 1}}}}},
                .table_entries = 1,
                .segments = {{.rows = 16}},
                .picks = {15}};
  const std::string bytes = EncodePlan(plan);
  EXPECT_EQ(CheckPlan(*DecodePlan(bytes), {}, setup, memory), absl::OkStatus());
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(DecodePlan(bytes.substr(0, size)).ok());
  }
  for (const auto spoil :
       {+[](StepPlan& p) { p.pools[0].table_edits[0].page.home = 4; },
        +[](StepPlan& p) { p.pools[0].table_edits[0].entry = 1; },
        +[](StepPlan& p) { p.table_entries = 1 << 30; },
        +[](StepPlan& p) { p.segments[0].rows = 17; }, +[](StepPlan& p) { p.picks[0] = 16; },
        +[](StepPlan& p) { p.kept_rows = {0}; }, +[](StepPlan& p) { p.filled_in_pass = {{0, 1}}; },
        +[](StepPlan& p) { p.segments[0].read = {kSkim}; },
        +[](StepPlan& p) { p.pools[0].copies = {{0, 0}}; }}) {
    StepPlan spoiled = plan;
    spoil(spoiled);
    EXPECT_FALSE(CheckPlan(spoiled, {}, setup, memory).ok());
  }
}

}  // namespace
}  // namespace longleaf
