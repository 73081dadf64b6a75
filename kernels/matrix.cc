#include "kernels/matrix.h"

#include <numeric>

namespace longleaf {
namespace {

int CountRows(const std::vector<WeightTensor>& parts) {
  int rows = 0;
  for (const WeightTensor& part : parts) rows += part.rows;
  return rows;
}

WeightFormat CommonFormat(const std::vector<std::vector<WeightTensor>>& experts) {
  WeightFormat common = experts.front().front().format;
  for (const std::vector<WeightTensor>& parts : experts) {
    for (const WeightTensor& part : parts) {
      const WeightFormat& own = part.format;
      if (own.element != common.element || (own.group == 0) != (common.group == 0)) return {};
      if (own.group > 0)
        common.group = std::gcd(common.group, std::gcd(own.group, part.first_column));
      if (own.scale_type != common.scale_type) common.scale_type = DType::kF32;
      common.zero_points |= own.zero_points;
    }
  }
  return common;
}

// Among the `rows` of an expert's stacked parts; at least `rows` past the end.
int RowOfLine(int line, int run, int rows, bool gated) {
  if (!gated) return line;
  const int output = line / (2 * run) * run + line % run;
  return output < rows / 2 ? output + line / run % 2 * (rows / 2) : rows;
}

}  // namespace

MatrixShape MatrixSource::Shape() const {
  const int rows = CountRows(experts.front());
  WeightFormat format = CommonFormat(experts);
  if (int8 && !format.quantized()) format.element = Element::kInt8;
  return {gating ? rows / 2 : rows, experts.front().front().columns,
          static_cast<int>(experts.size()), gating, format};
}

WeightTensor MatrixSource::Line(int expert, int line, int run) const {
  int row = RowOfLine(line, run, CountRows(experts[expert]), gating.has_value());
  for (const WeightTensor& part : experts[expert]) {
    if (row < part.rows) return part.Rows({row, row + 1});
    row -= part.rows;
  }
  return {};
}

float MatrixSource::BiasOf(int expert, int line, int run) const {
  const auto rows = static_cast<int>(bias.size() / experts.size());
  const int row = RowOfLine(line, run, rows, gating.has_value());
  return row < rows ? bias[int64_t{expert} * rows + row] : 0;
}

}  // namespace longleaf
