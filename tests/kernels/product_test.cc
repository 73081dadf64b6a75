#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "kernels/numbers.h"
#include "tests/kernels/backends.h"

namespace longleaf {
namespace {

struct Shape {
  int rows;
  int inputs;
  int outputs;
};

// Each side of the row counts at which tiles change, inputs that leave a short last part or none,
// and outputs that end inside a fragment.
constexpr Shape kShapes[] = {{1, 16, 1},     {1, 1040, 101}, {3, 576, 320}, {16, 48, 64},
                             {17, 272, 70},  {32, 784, 129}, {33, 144, 17}, {64, 400, 264},
                             {65, 336, 100}, {131, 176, 290}};

// A sum in float64, and a bound on how far float32 may stray from it in any order.
struct Sum {
  double value = 0;
  double error = 0;
};

Sum Dot(const float* a, const float* b, int count) {
  Sum sum;
  for (int i = 0; i < count; ++i) {
    const double term = double{a[i]} * b[i];
    sum.value += term;
    sum.error += std::fabs(term) * 2e-6;
  }
  return sum;
}

class ProductTest : public BackendTest {
 protected:
  static constexpr int kMargin = 16;
  static constexpr float kUntouched = 77;

  // Columns in the middle of a wider tensor, which has a spare row too.
  Tensor NewOutput(DType type, int rows, int columns) {
    const int width = columns + 2 * kMargin;
    wide_ = bench().NewTensor(type, rows + 1, width, std::vector((rows + 1) * width, kUntouched));
    return wide_.Rows({0, rows}).Columns({kMargin, kMargin + columns});
  }

  std::vector<float> ReadAndCheckMargins(Tensor out) {
    const std::vector<float> all = bench().Read(wide_);
    EXPECT_EQ(std::ranges::count(all, kUntouched), std::ssize(all) - out.rows * out.columns);
    return bench().Read(out);
  }

 private:
  Tensor wide_;
};
INSTANTIATE_FOR_BACKENDS(ProductTest);

TEST_P(ProductTest, MatchesFloat64) {
  bool biased = false;
  for (const auto [rows, inputs, outputs] : kShapes) {
    SCOPED_TRACE(Cat(rows, " rows, ", inputs, " inputs, ", outputs, " outputs"));
    biased = !biased;
    const std::vector<float> x = RandomNumbers(random_, rows * inputs);
    std::vector<float> weights = RandomNumbers(random_, outputs * inputs, 0.1F);
    const std::vector<float> bias = RandomNumbers(random_, biased ? outputs : 0);
    const std::vector<Tensor> parts = {HostTensor(weights, outputs, inputs)};
    const Matrix matrix = Must(backend().LoadMatrix({{parts}, bias}));
    const Tensor out = NewOutput(DType::kF32, rows, outputs);
    backend().Multiply(bench().NewTensor(type(), rows, inputs, x), matrix, out);

    const std::vector<float> actual = ReadAndCheckMargins(out);
    for (int i = 0; i < rows * outputs; ++i) {
      const Sum sum = Dot(&x[i / outputs * inputs], &weights[i % outputs * inputs], inputs);
      ASSERT_NEAR(actual[i], sum.value + (biased ? bias[i % outputs] : 0), sum.error + 1e-6) << i;
    }
  }
}

TEST_P(ProductTest, GatedMatchesFloat64) {
  // cuBLASLt's gate and up are rounded to bf16 before they meet, and SiLU's slope is below 1.1.
  const double rounding = type() == DType::kF32 ? 1e-5 : 1.01 / 256;
  const double inner_rounding = backend().info().exact ? 0 : rounding;
  for (const auto [rows, inputs, outputs] : kShapes) {
    SCOPED_TRACE(Cat(rows, " rows, ", inputs, " inputs, ", outputs, " outputs"));
    const std::vector<float> x = RandomNumbers(random_, rows * inputs);
    std::vector<float> gates = RandomNumbers(random_, outputs * inputs, 0.1F);
    std::vector<float> ups = RandomNumbers(random_, outputs * inputs, 0.1F);
    const Matrix matrix = Must(backend().LoadMatrix(
        {.experts = {{HostTensor(gates, outputs, inputs), HostTensor(ups, outputs, inputs)}},
         .gating = Gating()}));
    const Tensor out = NewOutput(type(), rows, outputs);
    backend().Multiply(bench().NewTensor(type(), rows, inputs, x), matrix, out);

    const std::vector<float> actual = ReadAndCheckMargins(out);
    for (int i = 0; i < rows * outputs; ++i) {
      const Sum gate = Dot(&x[i / outputs * inputs], &gates[i % outputs * inputs], inputs);
      const Sum up = Dot(&x[i / outputs * inputs], &ups[i % outputs * inputs], inputs);
      const double silu = gate.value / (1 + std::exp(-gate.value));
      const double error =
          1.1 * (gate.error + inner_rounding * std::abs(gate.value)) * std::abs(up.value) +
          (up.error + (inner_rounding + rounding) * std::abs(up.value)) * std::abs(silu);
      ASSERT_NEAR(actual[i], silu * up.value, error) << i;
    }
  }
}

TEST_P(ProductTest, HugeGatesSaturate) {
  std::vector<float> gates(2 * 16);
  gates[0] = -512;
  gates[16] = 512;
  std::vector<float> ups(2 * 16, 0.125F);
  const Matrix matrix = Must(backend().LoadMatrix(
      {.experts = {{HostTensor(gates, 2, 16), HostTensor(ups, 2, 16)}}, .gating = Gating()}));
  const Tensor out = bench().NewTensor(type(), 1, 2);
  backend().Multiply(bench().NewTensor(type(), 1, 16, std::vector(16, 1.0F)), matrix, out);
  const std::vector<float> actual = bench().Read(out);
  EXPECT_NEAR(actual[0], 0, 1e-20);
  EXPECT_EQ(actual[1], 1024);
}

TEST_P(ProductTest, StacksPartsOfAnyTypeStrideAndAlignment) {
  constexpr int kInputs = 32;
  std::vector<float> wide = RandomNumbers(random_, 5 * 3 * kInputs);
  const std::vector<float> narrow = RandomNumbers(random_, 7 * kInputs);
  std::vector<std::byte> odd(1 + narrow.size() * 2);
  Convert(narrow.data(), DType::kF32, &odd[1], DType::kBF16, std::ssize(narrow));
  std::vector<uint16_t> halves(kInputs, 0x3E00);  // 1.5 in f16.
  const Tensor first = HostTensor(wide, 5, 3 * kInputs).Columns({kInputs, 2 * kInputs});
  const std::vector<Tensor> parts = {
      first,
      first.Rows({0, 0}),
      {&odd[1], DType::kBF16, 7, kInputs, kInputs},
      {reinterpret_cast<std::byte*>(halves.data()), DType::kF16, 1, kInputs, kInputs}};
  const Matrix matrix = Must(backend().LoadMatrix({.experts = {parts}}));
  ASSERT_EQ(matrix.outputs, 13);

  std::vector<float> identity(kInputs * kInputs);
  std::vector<float> expected;
  for (int i = 0; i < kInputs; ++i) {
    identity[i * kInputs + i] = 1;
    for (int r = 0; r < 5; ++r) expected.push_back(first.Row<float>(r)[i]);
    for (int r = 0; r < 7; ++r) expected.push_back(narrow[r * kInputs + i]);
    expected.push_back(1.5F);
  }
  const Tensor out = bench().NewTensor(DType::kF32, kInputs, 13);
  backend().Multiply(bench().NewTensor(type(), kInputs, kInputs, identity), matrix, out);
  EXPECT_EQ(bench().Read(out), expected);
}

TEST_P(ProductTest, ARankWithNothingToDoWritesZerosOrNothing) {
  const std::vector<Tensor> no_inputs = {{.rows = 20}};
  const Matrix shallow = Must(backend().LoadMatrix({.experts = {no_inputs}}));
  const Tensor out = NewOutput(DType::kF32, 3, 20);
  backend().Multiply(bench().NewTensor(type(), 3, 0), shallow, out);
  EXPECT_EQ(ReadAndCheckMargins(out), std::vector<float>(3 * 20));

  const std::vector<Tensor> no_outputs = {{.columns = 16, .stride = 16}};
  const Matrix plain = Must(backend().LoadMatrix({.experts = {no_outputs}}));
  const Matrix gated =
      Must(backend().LoadMatrix({.experts = {{no_outputs[0], no_outputs[0]}}, .gating = Gating()}));
  const Tensor x = bench().NewTensor(type(), 3, 16);
  const Tensor nothing = NewOutput(DType::kF32, 3, 0);
  backend().Multiply(x, plain, nothing);
  ReadAndCheckMargins(nothing);
  const Tensor no_pairs = NewOutput(type(), 3, 0);
  backend().Multiply(x, gated, no_pairs);
  ReadAndCheckMargins(no_pairs);
}

TEST_P(ProductTest, PaddingRowsOfNanHarmNoOtherRow) {
  std::vector<float> weights = RandomNumbers(random_, 24 * 80);
  const std::vector<Tensor> parts = {HostTensor(weights, 24, 80)};
  const Matrix matrix = Must(backend().LoadMatrix({.experts = {parts}}));
  const Tensor x = bench().NewTensor(type(), 8, 80);
  bench().Write(x.Rows({0, 5}), RandomNumbers(random_, 5 * 80));
  const Tensor out = bench().NewTensor(DType::kF32, 8, 24);
  backend().Multiply(x, matrix, out);
  for (const float value : bench().Read(out.Rows({0, 5}))) ASSERT_TRUE(std::isfinite(value));
}

// The whole is one product. The pieces take every tile shape, split over the inputs and not.
TEST_P(ProductTest, NoBitDependsOnTheRowsOrOutputsBeside) {
  if (!backend().info().exact) GTEST_SKIP() << "cuBLASLt makes no such promise";
  constexpr int kRows = 200;
  constexpr int kInputs = 400;
  constexpr int kOutputs = 293;
  constexpr Range kRowPieces[] = {{0, 1}, {1, 14}, {14, 45}, {45, 105}, {105, 200}};
  constexpr Range kShards[] = {{0, 16}, {16, 64}, {64, kOutputs}};
  std::vector<float> gates = RandomNumbers(random_, kOutputs * kInputs, 0.1F);
  std::vector<float> ups = RandomNumbers(random_, kOutputs * kInputs, 0.1F);
  const std::vector<float> bias = RandomNumbers(random_, kOutputs);
  // Magnitudes vary, so that sums round and their order shows.
  std::vector<float> numbers = RandomNumbers(random_, kRows * kInputs);
  for (float& number : numbers) number = std::ldexp(number, -static_cast<int>(random_() % 8));
  const Tensor x = bench().NewTensor(type(), kRows, kInputs, numbers);

  for (const bool gated : {false, true}) {
    const auto multiply = [&](std::span<const Range> pieces, std::span<const Range> shards) {
      const Tensor out = bench().NewTensor(gated ? type() : DType::kF32, kRows, kOutputs);
      for (const Range shard : shards) {
        const Tensor gate = HostTensor(gates, kOutputs, kInputs).Rows(shard);
        const Tensor up = HostTensor(ups, kOutputs, kInputs).Rows(shard);
        const Matrix matrix = Must(backend().LoadMatrix(
            gated
                ? MatrixSource{.experts = {{gate, up}}, .gating = Gating()}
                : MatrixSource{{{gate}}, {bias.begin() + shard.begin, bias.begin() + shard.end}}));
        for (const Range piece : pieces) {
          backend().Multiply(x.Rows(piece), matrix, out.Rows(piece).Columns(shard));
        }
        bench().Finish();
      }
      return bench().Read(out);
    };
    const std::vector<float> whole = multiply({{{0, kRows}}}, {{{0, kOutputs}}});
    EXPECT_TRUE(std::ranges::all_of(whole, [](float value) { return std::isfinite(value); }));
    EXPECT_TRUE(SameBits(whole, multiply(kRowPieces, kShards))) << "gated: " << gated;
  }
}

}  // namespace
}  // namespace longleaf
