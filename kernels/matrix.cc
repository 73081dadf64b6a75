#include "kernels/matrix.h"

#include <algorithm>
#include <bit>

#include "kernels/int8.h"
#include "kernels/numbers.h"

namespace longleaf {

MatrixShape MatrixSource::Shape() const {
  const std::vector<Tensor>& parts = experts.front();
  int rows = 0;
  for (const Tensor& part : parts) rows += part.rows;
  return {gating ? rows / 2 : rows, parts.front().columns, static_cast<int>(experts.size()), gating,
          int8};
}

Tensor MatrixSource::Line(int expert, int line, int run) const {
  std::span<const Tensor> parts = experts[expert];
  if (gating) {
    parts = parts.subspan(line / run % 2, 1);
    line = line / (2 * run) * run + line % run;
  }
  for (const Tensor& part : parts) {
    if (line < part.rows) return part.Rows({line, line + 1});
    line -= part.rows;
  }
  return {};
}

float QuantizeLine(Tensor line, std::span<int8_t> codes) {
  std::vector<float> numbers(codes.size());
  Convert(line.data, line.type, numbers.data(), DType::kF32, std::ssize(numbers));
  int32_t peak = 0;  // Magnitudes order as their bits do, and this form vectorises.
  for (const float x : numbers) peak = std::max(peak, std::bit_cast<int32_t>(x) & INT32_MAX);
  const float scale = ScaleFor(std::bit_cast<float>(peak));
  std::ranges::transform(numbers, codes.begin(), [&](float x) { return EncodeInt8(x, scale); });
  return scale;
}

}  // namespace longleaf
