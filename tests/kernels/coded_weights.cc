#include "tests/kernels/coded_weights.h"

#include <cmath>

#include "base/status.h"

namespace longleaf {
namespace {

// As the OCP's specifications define their small floats.
double DecodeFloat(int code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
  const double magnitude =
      exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  return code >> (exponent_bits + mantissa_bits) == 0 ? magnitude : -magnitude;
}

}  // namespace

std::vector<WeightFormat> CodedFormats() {
  using enum DType;
  using enum Element;
  return {{kE4M3},
          {kE4M3, 128, kF32},
          {kE4M3, 48, kBF16},
          {kInt4, 128, kF16, /*zero_points=*/true},
          {kInt4, 256, kBF16},
          {kInt4, 32, kBF16},
          {kInt4, 64, kF32, /*zero_points=*/true},
          {kInt4, 16, kF16, /*zero_points=*/true},
          {kE2M1, 16, kF16},
          {kE2M1, 32, kBF16}};
}

bool IsCoded(const WeightFormat& format) {
  return format.quantized() && format.element != Element::kInt8;
}

std::string NameOf(const WeightFormat& format) {
  constexpr const char* kNames[kElements] = {"floats", "int8", "E4M3", "int4", "E2M1"};
  return Cat(kNames[static_cast<int>(format.element)],
             format.group > 0 ? Cat(" in groups of ", format.group) : "",
             format.zero_points ? " with zero points" : "");
}

CodedWeights::CodedWeights(std::mt19937& random, const WeightFormat& format, int rows, int columns)
    : format_(format),
      rows_(rows),
      columns_(columns),
      bits_(format.element == Element::kE4M3 ? 8 : 4),
      groups_(format.group > 0 ? CeilDiv(columns, format.group) : 1),
      bytes_(static_cast<size_t>(rows) * columns * bits_ / 8) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      SetCode(row, column, static_cast<int>(random() % (1 << bits_)));
    }
  }
  // Weights of about 0.1.
  const int exponent = bits_ == 8 ? -14 : -10;
  for (int i = 0; i < rows * groups_; ++i) {
    const auto steps = static_cast<float>(8 + random() % 8);
    scales_.push_back(std::ldexp(random() % 4 == 0 ? -steps : steps, exponent + i % 2));
    zero_points_.push_back(format.zero_points ? random() % 16 : 8);
  }
}

WeightTensor CodedWeights::View() const {
  WeightTensor view;
  view.format = format_;
  view.rows = rows_;
  view.columns = columns_;
  view.data = reinterpret_cast<const std::byte*>(bytes_.data());
  view.row_bytes = columns_ * bits_ / 8;
  view.scales = scales_.data();
  view.zero_points = format_.zero_points ? zero_points_.data() : nullptr;
  view.scale_stride = groups_;
  view.factor = factor_;
  return view;
}

double CodedWeights::Weight(int row, int column) const {
  const int code = Code(row, column);
  const int group = GroupOf(row, column);
  double value = code - zero_points_[group];
  if (format_.element == Element::kE4M3) value = DecodeFloat(code, 4, 3);
  if (format_.element == Element::kE2M1) value = DecodeFloat(code, 2, 1);
  return value * scales_[group] * factor_;
}

std::vector<float> CodedWeights::Weights() const {
  std::vector<float> weights;
  for (int row = 0; row < rows_; ++row) {
    for (int i = 0; i < columns_; ++i) weights.push_back(static_cast<float>(Weight(row, i)));
  }
  return weights;
}

void CodedWeights::SetCode(int row, int column, int code) {
  const int64_t bit = (int64_t{row} * columns_ + column) * bits_;
  if (code % 128 == 127) code -= 127;
  bytes_[bit / 8] ^= (Code(row, column) ^ code) << bit % 8;
}

void CodedWeights::RepeatFirstInput() {
  for (int row = 0; row < rows_; ++row) {
    SetCode(row, columns_ - 1, Code(row, 0));
    Scale(row, columns_ - 1) = Scale(row, 0);
    zero_points_[GroupOf(row, columns_ - 1)] = zero_points_[GroupOf(row, 0)];
  }
}

int CodedWeights::Code(int row, int column) const {
  const int64_t bit = (int64_t{row} * columns_ + column) * bits_;
  return (bytes_[bit / 8] >> bit % 8) % (1 << bits_);
}

int CodedWeights::GroupOf(int row, int column) const {
  return row * groups_ + (format_.group > 0 ? column / format_.group : 0);
}

}  // namespace longleaf
