#include "kernels/cuda/weights.h"

#include <algorithm>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

// Converted numbers are still in the processor's cache when they go on to the staging.
constexpr int kPieceNumbers = 1 << 19;

// `fill` is called for each row of weights that the source has, and the others are zeros.
template <class Number>
absl::StatusOr<Buffer> UploadLines(
    CudaDevice& device, const MatrixSource& source,
    absl::FunctionRef<void(int row, const WeightTensor& line, Number* to)> fill) {
  const MatrixShape shape = source.Shape();
  const int lines = CountLines(shape);
  const int rows = shape.experts * lines;
  const int64_t row_bytes = shape.inputs * int64_t{sizeof(Number)};
  ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(rows * row_bytes, "the weights"));
  if (shape.inputs == 0) return buffer;
  const int piece_rows = std::min(rows, CeilDiv(kPieceNumbers, shape.inputs));
  std::vector<Number> piece(static_cast<size_t>(piece_rows) * shape.inputs);
  for (int first = 0; first < rows; first += piece_rows) {
    const int count = std::min(piece_rows, rows - first);
    for (int row = first; row < first + count; ++row) {
      Number* to = &piece[static_cast<size_t>(row - first) * shape.inputs];
      const WeightTensor line = source.Line(row / lines, row % lines, kGateRun);
      if (line.rows > 0) {
        fill(row, line, to);
      } else {
        std::fill_n(to, shape.inputs, Number());
      }
    }
    device.Upload(buffer.get() + first * row_bytes, piece.data(), count * row_bytes);
  }
  return buffer;
}

absl::StatusOr<Buffer> UploadFloats(CudaDevice& device, std::span<const float> numbers) {
  ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(std::ssize(numbers) * 4, "the weights"));
  if (!numbers.empty()) device.Upload(buffer.get(), numbers.data(), numbers.size_bytes());
  return buffer;
}

}  // namespace

absl::StatusOr<Matrix> UploadMatrix(CudaDevice& device, const MatrixSource& source) {
  Matrix matrix{source.Shape()};
  if (matrix.format.quantized()) {
    std::vector<float> scales(static_cast<size_t>(matrix.experts) * CountLines(matrix));
    std::vector<int8_t> codes(matrix.inputs);
    const auto quantize = [&](int row, const WeightTensor& line, int8_t* to) {
      scales[row] = line.Quantize(codes);
      const int8_t* from = codes.data();
      for (int first = 0; first < line.columns; first += 16) {
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i) to[first + PlaceOfCode(i)] = from[first + i];
      }
    };
    ASSIGN_OR_RETURN(matrix.weights, UploadLines<int8_t>(device, source, quantize));
    ASSIGN_OR_RETURN(matrix.scales, UploadFloats(device, scales));
  } else {
    const auto convert = [](int /*row*/, const WeightTensor& line, BF16* to) {
      line.Widen(DType::kBF16, to);
    };
    ASSIGN_OR_RETURN(matrix.weights, UploadLines<BF16>(device, source, convert));
  }
  if (!source.bias.empty()) {
    ASSIGN_OR_RETURN(matrix.bias, UploadFloats(device, source.bias));
  }
  RETURN_IF_ERROR(device.Wait());
  return matrix;
}

}  // namespace longleaf
