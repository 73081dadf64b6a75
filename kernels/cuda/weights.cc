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

void ConvertRow(Tensor from, int row, BF16* to) {
  Convert(from.Row(row), from.type, to, DType::kBF16, from.columns);
}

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

absl::StatusOr<Matrix> UploadMatrix(CudaDevice& device, std::span<const Tensor> parts,
                                    std::span<const float> bias) {
  Matrix matrix{.inputs = parts.front().columns};
  for (const Tensor& part : parts) matrix.outputs += part.rows;
  auto part = parts.begin();
  int part_start = 0;
  const auto fill = [&](int row, BF16* to) {
    while (row >= part_start + part->rows) part_start += (part++)->rows;
    ConvertRow(*part, row - part_start, to);
  };
  ASSIGN_OR_RETURN(matrix.weights, UploadRows(device, matrix.outputs, matrix.inputs, fill));
  if (!bias.empty()) {
    ASSIGN_OR_RETURN(matrix.bias, device.Allocate(std::ssize(bias) * 4, "the weights"));
    device.Upload(matrix.bias.get(), bias.data(), bias.size_bytes());
  }
  RETURN_IF_ERROR(device.Wait());
  return matrix;
}

absl::StatusOr<Matrix> UploadGatedMatrix(CudaDevice& device, Tensor gate, Tensor up) {
  Matrix matrix{.outputs = gate.rows, .inputs = gate.columns};
  const auto fill = [&](int row, BF16* to) {
    const int run = row / kGateRun;
    const int output = run / 2 * kGateRun + row % kGateRun;
    if (output < matrix.outputs) {
      ConvertRow(run % 2 == 0 ? gate : up, output, to);
    } else {
      std::fill_n(to, matrix.inputs, BF16());
    }
  };
  ASSIGN_OR_RETURN(matrix.weights,
                   UploadRows(device, GatedRows(matrix.outputs), matrix.inputs, fill));
  RETURN_IF_ERROR(device.Wait());
  return matrix;
}

}  // namespace longleaf
