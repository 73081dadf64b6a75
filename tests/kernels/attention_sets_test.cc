// Hopper's attention against the portable kernels, bit for bit.
#include "tests/kernels/attention_edge_rig.h"

namespace longleaf {

void KernelSetsTest::SetUp() {
  BackendTest::SetUp();
  BackendOptions options = GetParam().options;
  options.cuda_kernels = CudaKernels::kHopper;
  absl::StatusOr<std::unique_ptr<Backend>> hopper = GetParam().create(options);
  if (!hopper.ok() && !GetParam().emulate) GTEST_SKIP() << "DID NOT RUN: " << hopper.status();
  hopper_ = std::make_unique<Bench>(Must(std::move(hopper)));
  options.cuda_kernels = CudaKernels::kPortable;
  portable_ = std::make_unique<Bench>(Must(GetParam().create(options)));
}

void KernelSetsTest::ExpectEqualBits(const AttentionCase& test) {
  SCOPED_TRACE(test.name);
  const auto wanted = test.Run(*portable_, type(), test.rows, /*spread=*/false);
  for (const bool spread : {false, true}) {
    EXPECT_TRUE(Identical(test.Run(*hopper_, type(), test.rows, spread), wanted)) << spread;
  }
}

TEST_P(KernelSetsTest, AgreeAtTheEdges) {
  for (const AttentionCase& test : EdgeCases(random_)) ExpectEqualBits(test);
}

TEST_P(KernelSetsTest, AgreeOnRandomCases) {
  std::mt19937 random(2);
  for (int i = 0; i < 6; ++i) ExpectEqualBits(RandomCase(random));
}

// More tasks than blocks, of every kind.
TEST_P(KernelSetsTest, AgreeOnAStepOfPromptsTreesAndDecoding) {
  const AttentionModel model = {.group_heads = 4, .layer_heads = {2, 1}};
  const auto tokens = RandomTokens(random_, model, 600);
  const auto run = [&](Bench& bench) {
    KvRig rig(bench, type(), model);
    const auto after = [&](int context, int rows, const std::vector<int>& parents = {}) {
      const int sequence = rig.Open();
      rig.Load(sequence, std::span(tokens).first(context));
      return Work{sequence, std::span(tokens).subspan(context, rows), parents};
    };
    return rig.Step({after(513, 1), after(0, 150), after(126, 4, {-1, 0, 0, 2}), after(100, 65),
                     after(20, 30), after(0, 1)});
  };
  const auto hopper = run(*hopper_);
  const auto portable = run(*portable_);
  for (size_t i = 0; i < hopper.size(); ++i) EXPECT_TRUE(Identical(hopper[i], portable[i])) << i;
}

// Far enough for the heads to take their tasks one after another, and for longer splits.
TEST_P(KernelSetsTest, AgreeOnALongContext) {
  const AttentionModel model = {.rule = {.block = 256}, .group_heads = 3};
  const auto tokens = RandomTokens(random_, model, 256);
  const auto run = [&](Bench& bench) {
    KvRig rig(bench, type(), model, {.max_heads = 256, .max_context = 1 << 15});
    const int sequence = rig.Open();
    rig.Load(sequence, tokens);
    rig.Repeat(sequence, 0, 63);
    return rig.Feed(sequence, std::span(tokens).first(65));
  };
  EXPECT_TRUE(Identical(run(*hopper_), run(*portable_)));
}

namespace {

// A real card's default case. attention_emulated_test.cc has the emulator's.
std::vector<BackendCase> GpuCases() {
  std::vector<BackendCase> cases = CudaCases();
  std::erase_if(cases, [](const BackendCase& cuda) {
    return cuda.emulate || !cuda.options.exact || cuda.options.cuda_kernels != CudaKernels::kAuto;
  });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Ops, KernelSetsTest, testing::ValuesIn(GpuCases()),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(KernelSetsTest);

}  // namespace
}  // namespace longleaf
