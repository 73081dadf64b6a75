// Whole models on the CUDA back end, against log-probabilities that bundle.py has recorded from
// transformers. LONGLEAF_RECORDED names the folder of checkpoints.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <numeric>

#include "base/json.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/worker/engine/test_group.h"

namespace longleaf {
namespace {

// The parameter is --exact.
class Recorded : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("LONGLEAF_RECORDED");
    if (folder == nullptr) GTEST_SKIP() << "DID NOT RUN: `./dev gpu-bundle` makes the recordings";
    for (const auto& entry : std::filesystem::directory_iterator(folder)) models_.push_back(entry);
    std::ranges::sort(models_);
    ASSERT_FALSE(models_.empty());
  }

  // Scoring a prompt one row at a time takes decoding's path, with tokens that we choose.
  static void Check(const std::filesystem::path& model, int ranks, int step_tokens, bool graphs) {
    const Json recording = ReadJsonFile(model / "recording.json").value();
    TestGroup group({.model = model,
                     .device = Device::kCuda,
                     .exact = GetParam(),
                     .graphs = graphs,
                     .ranks = ranks,
                     .step_tokens = step_tokens,
                     .device_kv = 16 << 20,
                     .host_kv = 0});
    const Answer answer = group.Generate({.tokens = recording["tokens"].get<std::vector<int32_t>>(),
                                          .logprobs = 1,
                                          .score_prompt = true});
    ASSERT_EQ(answer.prompt_scores.size(), recording["own"].size()) << answer.error;

    std::vector<double> errors;
    for (size_t i = 0; i < answer.prompt_scores.size(); ++i) {
      const Token& token = answer.prompt_scores[i];
      errors.push_back(std::abs(token.logprob - recording["own"][i].get<double>()));
      errors.push_back(
          std::abs(token.alternatives.at(0).logprob - recording["best"][i].get<double>()));
    }
    const double worst = std::ranges::max(errors);
    const double mean = std::reduce(errors.begin(), errors.end()) / std::ssize(errors);
    std::cout << model.filename().string() << ", " << ranks << " ranks, steps of " << step_tokens
              << (graphs ? "" : ", no graphs") << ": worst error " << worst << ", mean " << mean
              << '\n';
    EXPECT_LT(worst, recording["worst_error"].get<double>());
    EXPECT_LT(mean, recording["mean_error"].get<double>());
  }

  std::vector<std::filesystem::path> models_;
};

TEST_P(Recorded, EveryFamilyInPrefillAndDecoding) {
  for (const std::filesystem::path& model : models_) {
    Check(model, 1, 512, true);
    Check(model, 1, 1, true);
    Check(model, 1, 7, false);
  }
}

// One model, since NCCL takes seconds to form each group.
TEST_P(Recorded, Ranks) {
  for (const int ranks : {2, 4}) {
    if (*CountCudaDevices() < ranks) {
      GTEST_SKIP() << "DID NOT RUN: too few GPUs for " << ranks << " ranks or more";
    }
    Check(models_.back(), ranks, 16, true);
  }
}

INSTANTIATE_TEST_SUITE_P(, Recorded, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Exact" : "CublasLt"; });

}  // namespace
}  // namespace longleaf
