#include "kernels/cuda/weights.h"

#include <algorithm>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

// Converted numbers are still in the processor's cache when they go on to the staging.
constexpr int kPieceNumbers = 1 << 19;

// `fill` is called for each row in turn.
absl::StatusOr<Buffer> UploadRows(CudaDevice& device, int rows, int columns,
                                  absl::FunctionRef<void(int row, BF16* to)> fill) {
  const int64_t row_bytes = int64_t{columns} * SizeOf(DType::kBF16);
  ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(rows * row_bytes, "the weights"));
  if (columns == 0) return buffer;
  const int piece_rows = std::min(rows, CeilDiv(kPieceNumbers, columns));
  std::vector<BF16> piece(static_cast<size_t>(piece_rows) * columns);
  for (int first = 0; first < rows; first += piece_rows) {
    const int count = std::min(piece_rows, rows - first);
    for (int i = 0; i < count; ++i) fill(first + i, &piece[static_cast<size_t>(i) * columns]);
    device.Upload(buffer.get() + first * row_bytes, piece.data(), count * row_bytes);
  }
  return buffer;
}

}  // namespace

absl::StatusOr<Matrix> UploadMatrix(CudaDevice& device, const MatrixSource& source) {
  if (source.int8) return absl::UnimplementedError("the CUDA back end has no int8 weights");
  Matrix matrix{source.Shape()};
  const int lines = CountLines(matrix);
  const auto fill = [&](int row, BF16* to) {
    const Tensor line = source.Line(row / lines, row % lines, kGateRun);
    if (line.rows > 0) return Convert(line.data, line.type, to, DType::kBF16, matrix.inputs);
    std::fill_n(to, matrix.inputs, BF16());
  };
  ASSIGN_OR_RETURN(matrix.weights, UploadRows(device, matrix.experts * lines, matrix.inputs, fill));
  if (!source.bias.empty()) {
    ASSIGN_OR_RETURN(matrix.bias, device.Allocate(std::ssize(source.bias) * 4, "the weights"));
    device.Upload(matrix.bias.get(), source.bias.data(), source.bias.size() * 4);
  }
  RETURN_IF_ERROR(device.Wait());
  return matrix;
}

}  // namespace longleaf
