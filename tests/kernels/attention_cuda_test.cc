// What only the CUDA back end's attention has.
#include "tests/kernels/attention_edge_rig.h"

namespace longleaf {
namespace {

class CudaAttentionTest : public BackendTest {
 protected:
  // A prompt, a short chain and single rows each have their own kernel.
  void Check(const AttentionCase& test) {
    SCOPED_TRACE(test.name);
    const auto results = test.Run(bench(), type(), test.rows, /*spread=*/false);
    if (test.model.rule.retrieve == 0) {  // Otherwise rounding may choose other blocks.
      EXPECT_LT(
          LargestDifference(results, AttendByDefinition(test.model, test.tokens, test.context)),
          AttentionTolerance(type(), test.model.int8));
    }
    EXPECT_TRUE(Identical(results, test.Run(bench(), type(), 50, /*spread=*/true)));

    AttentionCase last = test;
    last.context += test.rows - 3;
    EXPECT_TRUE(Identical(std::span(results).last(3), last.Run(bench(), type(), 1, true)));
  }
};

TEST_P(CudaAttentionTest, EveryKernelAgreesAtTheEdges) {
  for (const AttentionCase& test : EdgeCases(random_)) Check(test);
}

TEST_P(CudaAttentionTest, EveryKernelAgreesOnRandomCases) {
  for (int i = 0; i < 5; ++i) Check(RandomCase(random_));
}

TEST_P(CudaAttentionTest, ThePageWriteAddsPartialSumsInOrder) {
  const AttentionModel model = {.rule = IndexRule(16, 1, 2, 64), .layer_heads = {1, 2}};
  const auto tokens = RandomTokens(random_, model, 3 * 16);
  KvRig whole(bench(), type(), model);
  const int sequence = whole.Open();
  const auto wanted = whole.Feed(sequence, tokens);
  for (const int parts : {2, 3, 4}) {
    KvRig rig(bench(), type(), model, {.parts = parts});
    const int own = rig.Open();
    EXPECT_TRUE(Identical(rig.Feed(own, tokens), wanted)) << parts << " parts";
    EXPECT_TRUE(rig.Export(own) == whole.Export(sequence)) << parts << " parts";
  }
}

INSTANTIATE_TEST_SUITE_P(Ops, CudaAttentionTest, testing::ValuesIn(CudaCases()),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudaAttentionTest);

}  // namespace
}  // namespace longleaf
