#include "kernels/cuda/weights.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

// Converted lines are still in the processor's cache when they go on to the staging.
constexpr int kBatchBytes = 1 << 20;

// `fill` is called for each line that the source has, counted over all experts, and writes over
// zeros.
absl::StatusOr<Buffer> UploadLines(
    CudaDevice& device, const MatrixSource& source,
    absl::FunctionRef<void(int line, const WeightTensor& row, std::span<uint8_t> to)> fill) {
  const MatrixShape shape = source.Shape();
  const int lines = CountLines(shape);
  const int all_lines = shape.experts * lines;
  const int64_t line_bytes = LineBytes(shape);
  ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(all_lines * line_bytes, "the weights"));
  if (shape.inputs == 0) return buffer;
  const int batch_lines = CeilDiv(kBatchBytes, LineBytes(shape));
  std::vector<uint8_t> batch;
  for (int first = 0; first < all_lines; first += batch_lines) {
    const int count = std::min(batch_lines, all_lines - first);
    batch.assign(count * line_bytes, 0);
    for (int line = first; line < first + count; ++line) {
      const WeightTensor row = source.Line(line / lines, line % lines, kGateRun);
      if (row.rows == 0) continue;
      fill(line, row, std::span(batch).subspan((line - first) * line_bytes, line_bytes));
    }
    device.Upload(buffer.get() + first * line_bytes, batch.data(), batch.size());
  }
  return buffer;
}

template <class Number>
absl::StatusOr<Buffer> UploadNumbers(CudaDevice& device, const std::vector<Number>& numbers) {
  const size_t bytes = std::span(numbers).size_bytes();
  ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(static_cast<int64_t>(bytes), "the weights"));
  if (bytes > 0) device.Upload(buffer.get(), numbers.data(), bytes);
  return buffer;
}

// Moves each code of a line to its PlaceOfCode.
template <int kBits>
void PlaceCodes(std::span<uint8_t> line) {
  constexpr int kPerWord = 32 / kBits;
  for (size_t first = 0; first < line.size(); first += 16) {
    uint32_t from[4];
    uint32_t to[4] = {};
    std::memcpy(from, &line[first], sizeof from);
#pragma GCC unroll 32
    for (int i = 0; i < 4 * kPerWord; ++i) {
      const uint32_t code = (from[i / kPerWord] >> i % kPerWord * kBits) % (1 << kBits);
      const int place = PlaceOfCode(i, kBits);
      to[place / kPerWord] |= code << place % kPerWord * kBits;
    }
    std::memcpy(&line[first], to, sizeof to);
  }
}

absl::Status UploadBf16(CudaDevice& device, const MatrixSource& source, Matrix& matrix) {
  const auto convert = [](int /*line*/, const WeightTensor& row, std::span<uint8_t> to) {
    row.Widen(DType::kBF16, to.data());
  };
  ASSIGN_OR_RETURN(matrix.weights, UploadLines(device, source, convert));
  return absl::OkStatus();
}

absl::Status UploadInt8(CudaDevice& device, const MatrixSource& source, Matrix& matrix) {
  std::vector<float> scales(static_cast<size_t>(matrix.experts) * CountLines(matrix));
  const auto quantize = [&](int line, const WeightTensor& row, std::span<uint8_t> to) {
    scales[line] = row.Quantize({reinterpret_cast<int8_t*>(to.data()), to.size()});
    PlaceCodes<8>(to);
  };
  ASSIGN_OR_RETURN(matrix.weights, UploadLines(device, source, quantize));
  ASSIGN_OR_RETURN(matrix.scales, UploadNumbers(device, scales));
  return absl::OkStatus();
}

// Writes a line's scales and zero points, given its first scale's place. Returns its own scale.
float PlaceScales(const WeightTensor& row, const ScaleLayout& layout, BF16* to) {
  const auto scale_of = [&](int input) {
    return double{row.RowScale()} * (row.format.group > 0 ? row.GroupScale(input) : 1);
  };
  double peak = 0;
  for (int input = 0; input < row.columns; input += layout.span()) {
    peak = std::max(peak, std::abs(scale_of(input)));
  }
  // Stored scales stay below 2^127, so that none rounds to infinity.
  const int exponent = ScaleExponent(row.format.element);
  const int excess = std::clamp(std::ilogb(peak), 126 - exponent, 253 - exponent) + exponent - 126;
  const double stored = std::ldexp(1, exponent - excess);
  for (int input = 0; input < row.columns; input += layout.span()) {
    BF16* half = to + 2 * layout.RunOf(0, 0, input);
    *half = BF16(static_cast<float>(scale_of(input) * stored));
    if (layout.run_words == ScaleLayout::kScaleWords) continue;
    half[ScaleLayout::kRunLines] =
        BF16(static_cast<float>(ScaleLayout::kZeroPointBias + row.ZeroPoint(input)));
  }
  return std::ldexp(1.0F, excess);
}

absl::Status UploadCodes(CudaDevice& device, const MatrixSource& source, Matrix& matrix) {
  const ScaleLayout layout = ScaleLayout::Of(matrix);
  const int lines = CountLines(matrix);
  const int bits = matrix.format.Bits(DType::kBF16);
  std::vector<float> line_scales(static_cast<size_t>(matrix.experts) * lines, 1);
  std::vector<BF16> scales(2 * layout.RunOf(matrix.experts, 0, 0));
  const auto copy = [&](int line, const WeightTensor& row, std::span<uint8_t> to) {
    std::memcpy(to.data(), row.Codes(), row.columns * bits / 8);
    bits == 8 ? PlaceCodes<8>(to) : PlaceCodes<4>(to);
    const int own = line % lines;
    const int64_t word = layout.RunOf(line / lines, own, 0) + own % 8;
    line_scales[line] = PlaceScales(row, layout, &scales[2 * word + own / 8 % 2]);
  };
  ASSIGN_OR_RETURN(matrix.weights, UploadLines(device, source, copy));
  ASSIGN_OR_RETURN(matrix.group_scales, UploadNumbers(device, scales));
  if (std::ranges::any_of(line_scales, [](float scale) { return scale != 1; })) {
    ASSIGN_OR_RETURN(matrix.scales, UploadNumbers(device, line_scales));
  }
  return absl::OkStatus();
}

}  // namespace

ScaleLayout ScaleLayout::Of(const MatrixShape& shape) {
  const int span = std::gcd(shape.format.group, kLongestSpan);
  return {.span_shift = std::countr_zero(static_cast<unsigned>(span)),
          .spans = CeilDiv(shape.inputs, span),
          .runs = CeilDiv(CountLines(shape), kRunLines),
          .run_words = shape.format.zero_points ? 2 * kScaleWords : kScaleWords};
}

absl::StatusOr<Matrix> UploadMatrix(CudaDevice& device, const MatrixSource& source) {
  Matrix matrix{source.Shape()};
  const auto upload = IsWidened(matrix.format.element) ? UploadCodes
                      : matrix.format.quantized()      ? UploadInt8
                                                       : UploadBf16;
  RETURN_IF_ERROR(upload(device, source, matrix));
  if (!source.bias.empty()) {
    const int lines = CountLines(matrix);
    std::vector<float> bias;
    for (int line = 0; line < matrix.experts * lines; ++line) {
      bias.push_back(source.BiasOf(line / lines, line % lines, kGateRun));
    }
    ASSIGN_OR_RETURN(matrix.bias, UploadNumbers(device, bias));
  }
  RETURN_IF_ERROR(device.Wait());
  return matrix;
}

}  // namespace longleaf
