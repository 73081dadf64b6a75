// Embedding, normalising and picking rows, and the life of a step.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/product_reference.h"

namespace longleaf {
namespace {

using RowOpsTest = BackendTest;
INSTANTIATE_FOR_BACKENDS(RowOpsTest);

TEST_P(RowOpsTest, EmbedsItsOwnTokensAndZeroesTheRest) {
  constexpr int kFirst = 100;
  constexpr int kTokens = 37;
  constexpr int kWidth = 272;
  std::vector<float> table = RandomNumbers(random_, kTokens * kWidth);
  table[5] = -0.0F;
  const Tensor lines = HostTensor(table, kTokens, kWidth);
  const std::vector<Row> rows = {{100}, {99}, {136}, {137}, {0}, {117}, {100}};
  for (const bool int8 : {false, true}) {
    const Matrix matrix = Must(backend().LoadMatrix({.experts = {{lines}}, .int8 = int8}));
    const Tensor out = bench().NewTensor(DType::kF32, std::ssize(rows), kWidth);
    backend().Embed(bench().NewArray(rows), matrix, kFirst, out);

    std::vector<float> expected;
    for (const Row& row : rows) {
      std::vector<float> numbers(kWidth);
      if (const int line = row.token - kFirst; line >= 0 && line < kTokens) {
        std::copy_n(lines.Row<float>(line), kWidth, numbers.begin());
      }
      if (int8) numbers = Dequantized(HostTensor(numbers, 1, kWidth));
      for (const float number : numbers) expected.push_back(0.0F + number);
    }
    EXPECT_TRUE(SameBits(bench().Read(out), expected)) << "int8: " << int8;
  }
}

TEST_P(RowOpsTest, AnEmptyTableEmbedsZeros) {
  const std::vector<WeightTensor> parts = {Tensor{.columns = 32, .stride = 32}};
  const Matrix matrix = Must(backend().LoadMatrix({.experts = {parts}}));
  const Tensor out = bench().NewTensor(DType::kF32, 1, 32);
  backend().Embed(bench().NewArray<Row>({{0}}), matrix, 0, out);
  EXPECT_EQ(bench().Read(out), std::vector<float>(32));
}

TEST_P(RowOpsTest, AddsAndNormalises) {
  constexpr int kRows = 5;
  constexpr float kEpsilon = 1e-5F;
  Must(backend().Reserve({.width = 8208}));
  for (const auto& [width, adds] : {std::pair{16, true}, {576, false}, {576, true}, {8208, true}}) {
    std::vector<float> sums = RandomNumbers(random_, kRows * width, 3);
    std::fill_n(sums.begin(), width, 1e-3F);  // Where epsilon matters.
    const std::vector<float> delta = RandomNumbers(random_, kRows * width, 1e-3F);
    const std::vector<float> gain = RandomNumbers(random_, width);
    const Tensor residual = bench().NewTensor(DType::kF32, kRows, width, sums);
    const Tensor x = bench().NewTensor(type(), kRows, width);
    backend().AddAndNorm(residual,
                         {adds ? bench().NewTensor(DType::kF32, kRows, width, delta) : Tensor()},
                         bench().NewArray(gain), kEpsilon, x);

    for (size_t i = 0; adds && i < sums.size(); ++i) sums[i] += delta[i];
    EXPECT_EQ(bench().Read(residual), sums);
    const std::vector<float> actual = bench().Read(x);
    for (int r = 0; r < kRows; ++r) {
      const float* row = &sums[r * width];
      const double scale =
          1 / std::sqrt(std::inner_product(row, row + width, row, 0.0) / width + kEpsilon);
      for (int i = 0; i < width; ++i) {
        const double expected = row[i] * scale * gain[i];
        const double error = type() == DType::kF32 ? 2e-6 : 1.01 / 256;
        ASSERT_NEAR(actual[r * width + i], expected, error * std::abs(expected)) << r << ", " << i;
      }
    }
  }
}

TEST_P(RowOpsTest, ARowNormalisesAloneAsAmongOthers) {
  constexpr int kRows = 70;
  constexpr int kWidth = 528;
  const Tensor residual =
      bench().NewTensor(DType::kF32, kRows, kWidth, RandomNumbers(random_, kRows * kWidth));
  const float* gain = bench().NewArray(RandomNumbers(random_, kWidth));
  const Tensor together = bench().NewTensor(type(), kRows, kWidth);
  const Tensor alone = bench().NewTensor(type(), kRows, kWidth);
  backend().AddAndNorm(residual, {}, gain, 1e-6F, together);
  for (int r = 0; r < kRows; ++r) {
    backend().AddAndNorm(residual.Rows({r, r + 1}), {}, gain, 1e-6F, alone.Rows({r, r + 1}));
  }
  EXPECT_EQ(bench().Read(together), bench().Read(alone));
}

TEST_P(RowOpsTest, PicksRows) {
  constexpr int kWidth = 48;
  const std::vector<float> numbers = RandomNumbers(random_, 9 * kWidth);
  const std::vector<int32_t> picks = {8, 0, 3, 3};
  const Tensor to = bench().NewTensor(type(), 4, kWidth);
  backend().PickRows(bench().NewTensor(type(), 9, kWidth, numbers), bench().NewArray(picks), to);
  std::vector<float> expected;
  for (const int pick : picks) {
    expected.insert(expected.end(), &numbers[pick * kWidth], &numbers[pick * kWidth] + kWidth);
  }
  EXPECT_EQ(bench().Read(to), expected);
}

// Only a back end that leaves a matmul in parts has to add them.
using CudaRowOpsTest = BackendTest;
INSTANTIATE_FOR_CASES(CudaRowOpsTest, CudaCases());

TEST_P(CudaRowOpsTest, ANormAddsPartsInOrder) {
  constexpr int kRows = 3;
  constexpr int kWidth = 48;
  constexpr int kCount = kRows * kWidth;
  std::vector<float> numbers = RandomNumbers(random_, 4 * kCount);
  for (float& number : numbers) number /= 3;  // So that sums round.
  const Tensor all = bench().NewTensor(DType::kF32, 4 * kRows, kWidth, numbers);
  const float* gain = bench().NewArray(RandomNumbers(random_, kWidth));
  std::vector<float> sums(kCount);
  for (int parts = 1; parts <= 4; ++parts) {
    std::vector<float> expected = RandomNumbers(random_, kCount);
    const Tensor residual = bench().NewTensor(DType::kF32, kRows, kWidth, expected);
    backend().AddAndNorm(residual, {{all.Rows({0, kRows}), parts, kRows * all.stride}}, gain, 1e-6F,
                         bench().NewTensor(type(), kRows, kWidth));
    for (int i = 0; i < kCount; ++i) expected[i] += sums[i] += numbers[(parts - 1) * kCount + i];
    EXPECT_EQ(bench().Read(residual), expected) << parts << " parts";
  }
}

using StepTest = BackendTest;
INSTANTIATE_FOR_BACKENDS(StepTest);

TEST_P(StepTest, PaddingIsSmallAndNeverFalls) {
  for (int rows = 1; rows <= 10000; ++rows) {
    const int padded = backend().PadRows(rows);
    ASSERT_GE(padded, rows);
    ASSERT_LE(padded, rows + std::max(7, rows / 8));
    ASSERT_LE(padded, backend().PadRows(rows + 1));
    ASSERT_EQ(backend().PadRows(padded), padded);
  }
}

TEST_P(StepTest, CopiesKeepTheirOrderAndTheirSourceMayChange) {
  std::byte* memory = bench().NewBytes(sizeof(int));
  int seen[3] = {};
  for (int value = 1; value <= 3; ++value) {
    backend().Upload(memory, &value, sizeof value);
    backend().Download(&seen[value - 1], memory, sizeof value);
  }
  bench().Finish();
  EXPECT_EQ(std::vector(seen, seen + 3), (std::vector{1, 2, 3}));
}

TEST_P(StepTest, ReplayedWorkReadsTheMemoryOfTheDay) {
  constexpr int kWidth = 64;
  std::vector<float> numbers = RandomNumbers(random_, kWidth * kWidth, 0.2F);
  const std::vector<WeightTensor> weights = {HostTensor(numbers, kWidth, kWidth)};
  const Matrix table = Must(backend().LoadMatrix({.experts = {weights}}));
  const Matrix gated =
      Must(backend().LoadMatrix({.experts = {{weights[0], weights[0]}}, .gating = Gating()}));
  const float* gain = bench().NewArray(RandomNumbers(random_, kWidth));
  Row* rows = bench().NewArray(std::vector<Row>(2));
  const Tensor residual = bench().NewTensor(DType::kF32, 2, kWidth);
  const Tensor x = bench().NewTensor(type(), 2, kWidth);
  const Tensor hidden = bench().NewTensor(type(), 2, kWidth);
  const Tensor logits = bench().NewTensor(DType::kF32, 2, kWidth);
  const auto pass = [&](int count) {
    const Range all{0, count};
    backend().Embed(rows, table, 0, residual.Rows(all));
    backend().AddAndNorm(residual.Rows(all), {}, gain, 1e-6F, x.Rows(all));
    backend().Multiply(x.Rows(all), gated, hidden.Rows(all));
    backend().Multiply(hidden.Rows(all), table, logits.Rows(all));
  };
  for (int step = 0; step < 8; ++step) {
    const int count = 1 + step % 2;
    const Row tokens[] = {{step}, {step + 20}};
    backend().Upload(rows, tokens, sizeof tokens);
    backend().Replay(count, [&] { pass(count); });
    const std::vector<float> replayed = bench().Read(logits.Rows({0, count}));
    pass(count);
    EXPECT_EQ(replayed, bench().Read(logits.Rows({0, count}))) << "step " << step;
  }
}

TEST_P(StepTest, AnAbortedGroupFailsItsStepsUntilItIsReplaced) {
  bench().group().Abort(absl::UnavailableError("rank 3 is gone"));
  EXPECT_EQ(backend().Finish(bench().group()), absl::UnavailableError("rank 3 is gone"));
  bench().Regroup({});
  bench().Finish();
}

}  // namespace
}  // namespace longleaf
