// Pins what one decoding step of the whole engine asks of CUDA, on rank 0, for a model of two
// layers.
#include <gtest/gtest.h>

#include "base/status.h"
#include "tests/emulator/emulator.h"
#include "tests/worker/engine/test_group.h"

namespace longleaf {
namespace {

using emulator::Counters;

enum class Kind : uint8_t { kDense, kRetrieval, kExperts };

struct Calls {
  int64_t kernels;
  int64_t library_products;
  int64_t collectives;
  int64_t copies;
  int64_t bytes_to_device;
  int64_t bytes_to_host;

  bool operator==(const Calls&) const = default;
};

void PrintTo(const Calls& calls, std::ostream* out) {
  *out << Cat("{", calls.kernels, ", ", calls.library_products, ", ", calls.collectives, ", ",
              calls.copies, ", ", calls.bytes_to_device, ", ", calls.bytes_to_host, "}");
}

struct Case {
  const char* name;
  Kind kind;
  bool exact;
  int ranks;
  int streams;
  Calls calls;  // Without graphs.
};

void PrintTo(const Case& step, std::ostream* out) { *out << step.name; }

// docs/cuda.md quotes these.
constexpr Case kCases[] = {
    {"Dense", Kind::kDense, false, 1, 1, {17, 7, 0, 6, 148, 196}},
    {"DenseExact", Kind::kDense, true, 1, 1, {24, 0, 0, 6, 148, 196}},
    {"DenseOnTwoRanks", Kind::kDense, false, 2, 1, {21, 7, 7, 7, 148, 212}},
    {"DenseExactOnTwoRanks", Kind::kDense, true, 2, 1, {32, 0, 11, 7, 148, 212}},
    {"TwoStreamsOnTwoRanks", Kind::kDense, false, 2, 2, {23, 7, 7, 7, 296, 408}},
    {"TwoStreamsExactOnTwoRanks", Kind::kDense, true, 2, 2, {46, 0, 11, 7, 296, 408}},
    {"Retrieval", Kind::kRetrieval, false, 1, 1, {28, 7, 0, 6, 196, 196}},
    {"RetrievalExact", Kind::kRetrieval, true, 1, 1, {35, 0, 0, 6, 196, 196}},
    {"RetrievalOnTwoRanks", Kind::kRetrieval, false, 2, 1, {32, 7, 7, 7, 196, 212}},
    {"RetrievalExactOnTwoRanks", Kind::kRetrieval, true, 2, 1, {43, 0, 11, 7, 196, 212}},
    {"Experts", Kind::kExperts, false, 1, 1, {23, 7, 0, 6, 148, 196}},
    {"ExpertsExact", Kind::kExperts, true, 1, 1, {30, 0, 0, 6, 148, 196}},
    {"ExpertsOnTwoRanks", Kind::kExperts, false, 2, 1, {27, 7, 7, 7, 148, 212}},
    {"ExpertsExactOnTwoRanks", Kind::kExperts, true, 2, 1, {40, 0, 11, 7, 148, 212}},
};

// Two ranks get equal shares of everything, as they do of real models.
WorkerOptions OptionsFor(const Case& step, bool graphs) {
  std::string config = R"("num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128,
                          "intermediate_size": 64)";
  if (step.kind == Kind::kExperts) {
    config += R"(, "model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2,
                 "moe_intermediate_size": 32)";
  }
  WorkerOptions options = TinyOptions(config);
  options.device = Device::kCuda;
  options.exact = step.exact;
  options.graphs = graphs;
  options.ranks = step.ranks;
  options.prefix_cache = false;
  if (step.kind == Kind::kRetrieval) options.attention = {true, 16, 16, 16, 1};
  return options;
}

// The counters' growth over one more token for each stream, in the middle of a page.
class OneStep {
 public:
  OneStep(const Case& step, bool graphs) {
    TestGroup group(OptionsFor(step, graphs));
    const std::vector<int32_t> prompt = RandomTokens(step.kind == Kind::kRetrieval ? 66 : 2, 1);
    const auto generate = [&](int tokens) {
      const Request request{.tokens = prompt, .max_tokens = tokens};
      for (const Answer& answer : group.Generate(std::vector(step.streams, request))) {
        EXPECT_EQ(answer.tokens.size(), tokens) << answer.error;
      }
      return emulator::ReadCounters(0);
    };
    generate(3);
    warm_ = generate(1);  // Every shape has now run twice, and so is captured.
    shorter_ = generate(1);
    longer_ = generate(2);
  }

  int64_t operator()(int64_t Counters::* counter) const {
    return (longer_.*counter - shorter_.*counter) - (shorter_.*counter - warm_.*counter);
  }

 private:
  Counters warm_;
  Counters shorter_;
  Counters longer_;
};

using DecodingStep = testing::TestWithParam<Case>;
INSTANTIATE_TEST_SUITE_P(Cuda, DecodingStep, testing::ValuesIn(kCases),
                         testing::PrintToStringParamName());

TEST_P(DecodingStep, MakesTheseCalls) {
  const OneStep step(GetParam(), /*graphs=*/false);
  EXPECT_EQ((Calls{step(&Counters::kernel_launches), step(&Counters::library_products),
                   step(&Counters::collectives), step(&Counters::copies),
                   step(&Counters::bytes_to_device), step(&Counters::bytes_to_host)}),
            GetParam().calls);
  EXPECT_EQ(step(&Counters::allocations), 0);
  EXPECT_EQ(step(&Counters::synchronisations), 0);
}

TEST_P(DecodingStep, IsAGraphForThePassAndOneForSampling) {
  const OneStep step(GetParam(), /*graphs=*/true);
  EXPECT_EQ(step(&Counters::graph_launches), 2);
  for (const auto counter :
       {&Counters::kernel_launches, &Counters::library_products, &Counters::collectives,
        &Counters::allocations, &Counters::synchronisations}) {
    EXPECT_EQ(step(counter), 0);
  }
}

}  // namespace
}  // namespace longleaf
