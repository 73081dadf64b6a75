#include "kernels/weight_tensor.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/int8.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

void Decode(const WeightTensor& row, std::span<float> weights) {
  const uint8_t* codes = row.Codes();
  const Element element = row.format.element;
  if (element == Element::kFloat)
    return Convert(codes, row.type, weights.data(), DType::kF32, row.columns);
  for (int i = 0; i < row.columns; ++i) {
    if (element == Element::kE4M3) {
      weights[i] = DecodeE4M3(codes[i]);
    } else {
      const int nibble = codes[i / 2] >> i % 2 * 4 & 15;
      weights[i] = element == Element::kE2M1 ? DecodeE2M1(nibble)
                                             : static_cast<float>(nibble - row.ZeroPoint(i));
    }
    if (row.format.group > 0) weights[i] *= row.GroupScale(i);
  }
}

std::vector<float> FloatsOf(const WeightTensor& row) {
  std::vector<float> weights(row.columns);
  Decode(row, weights);
  const float scale = row.RowScale();
  for (float& weight : weights) weight *= scale;
  return weights;
}

}  // namespace

WeightTensor::WeightTensor(Tensor floats)
    : rows(floats.rows),
      columns(floats.columns),
      data(floats.data),
      type(floats.type),
      row_bytes(floats.stride * SizeOf(floats.type)) {}

WeightTensor WeightTensor::Rows(Range range) const {
  WeightTensor slice = *this;
  slice.rows = range.size();
  slice.data += range.begin * row_bytes;
  slice.scales += range.begin * scale_stride;
  if (format.zero_points) slice.zero_points += range.begin * scale_stride;
  return slice;
}

WeightTensor WeightTensor::Columns(Range range) const {
  WeightTensor slice = *this;
  slice.columns = range.size();
  slice.first_column += range.begin;
  return slice;
}

WeightTensor WeightTensor::EveryOtherRow(int first) const {
  WeightTensor slice = Rows({first, first + (rows - first + 1) / 2});
  slice.row_bytes *= 2;
  slice.scale_stride *= 2;
  return slice;
}

const uint8_t* WeightTensor::Codes() const {
  return reinterpret_cast<const uint8_t*>(data) + int64_t{first_column} * format.Bits(type) / 8;
}

int WeightTensor::ZeroPoint(int column) const {
  return format.zero_points ? zero_points[(first_column + column) / format.group] : kMiddleNibble;
}

void WeightTensor::Widen(DType to_type, void* to) const {
  if (!format.quantized() && factor == 1) return Convert(Codes(), type, to, to_type, columns);
  Convert(FloatsOf(*this).data(), DType::kF32, to, to_type, columns);
}

float WeightTensor::Quantize(std::span<int8_t> codes) const {
  const std::vector<float> weights = FloatsOf(*this);
  int32_t peak = 0;  // Magnitudes order as their bits do, and this form vectorises.
  for (const float x : weights) peak = std::max(peak, std::bit_cast<int32_t>(x) & INT32_MAX);
  const float scale = ScaleFor(std::bit_cast<float>(peak));
  std::ranges::transform(weights, codes.begin(), [&](float x) { return EncodeInt8(x, scale); });
  return scale;
}

}  // namespace longleaf
