// Whole models on the CUDA back end, against log-probabilities that bundle.py has recorded from
// transformers. LONGLEAF_RECORDED names the folder of checkpoints.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "base/json.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/worker/engine/test_group.h"

namespace longleaf {
namespace {

// What transformers made of a random prompt and its greedy answer. Entry i of the two lists of
// log-probabilities is for the token after tokens[i].
struct Recording {
  std::vector<int32_t> tokens;
  size_t prompt_length = 0;
  std::vector<double> own;                        // Of the token that is there.
  std::vector<double> best;                       // Of the likeliest one.
  std::vector<std::pair<double, double>> limits;  // Quantiles of the errors, and their bounds.

  std::vector<int32_t> First(size_t count) const { return {tokens.data(), tokens.data() + count}; }
};

Recording ReadRecording(const std::filesystem::path& model) {
  const Json json = ReadJsonFile(model / "recording.json").value();
  Recording recording;
  json.at("tokens").get_to(recording.tokens);
  json.at("prompt_length").get_to(recording.prompt_length);
  json.at("own").get_to(recording.own);
  json.at("best").get_to(recording.best);
  json.at("limits").get_to(recording.limits);
  return recording;
}

void Judge(const std::string& rows, std::vector<double> errors, const Recording& recording) {
  ASSERT_TRUE(std::ranges::none_of(errors, [](double error) { return std::isnan(error); })) << rows;
  std::ranges::sort(errors);
  std::cout << "  " << rows << " rows' errors:";
  for (const auto& [quantile, limit] : recording.limits) {
    const double error = errors.at(static_cast<size_t>(quantile * (std::ssize(errors) - 1)));
    std::cout << " " << error << " at quantile " << quantile << ";";
    EXPECT_LT(error, limit) << rows << " rows, at quantile " << quantile;
  }
  std::cout << '\n';
}

void CheckPromptRows(TestGroup& group, const Recording& recording) {
  const Answer answer = group.Generate(
      {.tokens = recording.First(recording.prompt_length), .logprobs = 1, .score_prompt = true});
  ASSERT_EQ(answer.prompt_scores.size(), recording.prompt_length - 1) << answer.error;
  std::vector<double> errors;
  for (size_t i = 0; i < answer.prompt_scores.size(); ++i) {
    const Token& token = answer.prompt_scores[i];
    errors.push_back(std::abs(token.logprob - recording.own[i]));
    errors.push_back(std::abs(token.alternatives.at(0).logprob - recording.best[i]));
  }
  Judge("prompt", errors, recording);
}

// Where a near tie takes our greedy answer elsewhere, it starts again from the recorded token.
void CheckDecodedRows(TestGroup& group, const Recording& recording) {
  const std::vector<int32_t>& tokens = recording.tokens;
  std::vector<double> errors;
  for (size_t known = recording.prompt_length; known < tokens.size();) {
    const Answer answer = group.Generate({.tokens = recording.First(known),
                                          .max_tokens = static_cast<int>(tokens.size() - known),
                                          .logprobs = 0});
    ASSERT_FALSE(answer.tokens.empty()) << answer.error;
    for (size_t i = 0; i < answer.tokens.size(); ++i) {
      const Token& token = answer.tokens[i];
      // The first token comes from a row of the prompt.
      if (i > 0) errors.push_back(std::abs(token.logprob - recording.best[known - 1]));
      if (token.id != tokens[known++]) break;
    }
  }
  ASSERT_GT(errors.size(), (tokens.size() - recording.prompt_length) / 2)
      << "the greedy answer keeps leaving transformers'";
  Judge("decoded", errors, recording);
}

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

  static void Check(const std::filesystem::path& model, int ranks, int step_tokens, bool graphs) {
    std::cout << model.filename().string() << ", " << ranks << " ranks, steps of " << step_tokens
              << (graphs ? "" : ", no graphs") << '\n';
    const Recording recording = ReadRecording(model);
    TestGroup group({.model = model,
                     .device = Device::kCuda,
                     .exact = GetParam(),
                     .graphs = graphs,
                     .ranks = ranks,
                     .step_tokens = step_tokens,
                     .device_kv = 16 << 20,
                     .host_kv = 0,
                     .draft = {.kind = DrafterKind::kNone}});
    CheckPromptRows(group, recording);
    CheckDecodedRows(group, recording);
  }

  std::vector<std::filesystem::path> models_;
};

TEST_P(Recorded, EveryFamilyInPrefillAndDecoding) {
  for (const std::filesystem::path& model : models_) {
    Check(model, 1, 512, true);
    Check(model, 1, 7, false);
  }
}

// One model, since NCCL takes seconds to form each group.
TEST_P(Recorded, Ranks) {
  for (const int ranks : {2, 4}) {
    if (*CountCudaDevices() < ranks) {
      GTEST_SKIP() << "DID NOT RUN: too few GPUs for " << ranks << " ranks or more";
    }
    Check(models_.front().parent_path() / "qwen3-moe", ranks, 16, true);
  }
}

INSTANTIATE_TEST_SUITE_P(, Recorded, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Exact" : "CublasLt"; });

}  // namespace
}  // namespace longleaf
