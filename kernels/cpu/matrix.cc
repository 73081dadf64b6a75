#include "kernels/cpu/matrix.h"

#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/cpu/machine.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

constexpr int kGatedOutputs = kPanelOutputs / 2;

Tensor RowOf(const Tensor& tensor, int row) {
  return row < tensor.rows ? tensor.Rows({row, row + 1}) : Tensor{};
}

}  // namespace

absl::StatusOr<Matrix> MatrixPacker::Pack(std::span<const Tensor> parts,
                                          std::span<const float> bias) {
  Matrix matrix{.inputs = parts.front().columns};
  for (const Tensor& part : parts) matrix.outputs += part.rows;
  const int panels = CeilDiv(matrix.outputs, kPanelOutputs);
  ASSIGN_OR_RETURN(matrix.weights, PackPanels(panels, matrix.inputs, [&](int line) {
                     for (const Tensor& part : parts) {
                       if (line < part.rows) return RowOf(part, line);
                       line -= part.rows;
                     }
                     return Tensor{};
                   }));
  if (!bias.empty()) {
    ASSIGN_OR_RETURN(matrix.bias, Take(sizeof(float) * panels * kPanelOutputs));
    std::memcpy(matrix.bias.get(), bias.data(), bias.size_bytes());
  }
  return matrix;
}

absl::StatusOr<Matrix> MatrixPacker::PackGated(Tensor gate, Tensor up) {
  Matrix matrix{.outputs = gate.rows, .inputs = gate.columns};
  const int panels = CeilDiv(matrix.outputs, kGatedOutputs);
  ASSIGN_OR_RETURN(matrix.weights, PackPanels(panels, matrix.inputs, [&](int line) {
                     const int row = line / kPanelOutputs * kGatedOutputs + line % kGatedOutputs;
                     return RowOf(line % kPanelOutputs < kGatedOutputs ? gate : up, row);
                   }));
  return matrix;
}

absl::StatusOr<Buffer> MatrixPacker::PackPanels(int panels, int inputs,
                                                absl::FunctionRef<Tensor(int)> source) {
  const int words = device_.Words(inputs);
  const int64_t panel_words = int64_t{words} * kPanelOutputs;
  ASSIGN_OR_RETURN(Buffer buffer, Take(panels * panel_words * sizeof(Word)));
  const int tasks = std::min(panels, device_.pool.threads());
  device_.pool.ParallelFor(words > 0 ? tasks : 0, [&](int task, int /*thread*/) {
    std::vector<Word> converted(words);
    const Range mine = Share(panels, task, tasks);
    for (int line = mine.begin * kPanelOutputs; line < mine.end * kPanelOutputs; ++line) {
      const Tensor row = source(line);
      if (row.data == nullptr) continue;  // The arena is zeroed.
      Convert(row.data, row.type, converted.data(), device_.type, inputs);
      Word* to = reinterpret_cast<Word*>(buffer.get()) + line / kPanelOutputs * panel_words +
                 line % kPanelOutputs;
      for (int word = 0; word < words; ++word) to[word * kPanelOutputs] = converted[word];
    }
  });
  return buffer;
}

absl::StatusOr<Buffer> MatrixPacker::Take(int64_t bytes) {
  const size_t size = RoundUp<int64_t>(bytes, 256);
  if (size > unused_.size()) {
    const size_t arena_size = std::max(size, size_t{1} << 30);
    ASSIGN_OR_RETURN(arena_, MapMemory(arena_size));
    unused_ = {arena_.get(), arena_size};
  }
  Buffer buffer(unused_.data(), [arena = arena_](std::byte* /*start*/) {});
  unused_ = unused_.subspan(size);
  return buffer;
}

void MultiplyPacked(CpuDevice& device, Tensor x, const Matrix& matrix, bool gated, Tensor out) {
  // A block of rows stays in the second cache while the panels pass by.
  constexpr int kBlockBytes = 400 << 10;
  const int row_bytes = std::max(1, x.columns * SizeOf(x.type));
  const int blocks = CeilDiv(x.rows, std::max(48, kBlockBytes / row_bytes / 12 * 12));
  const int panels = CeilDiv(matrix.outputs, gated ? kGatedOutputs : kPanelOutputs);
  // Long runs of panels suit the prefetcher; with more to compute, shorter ones balance better.
  const int runs = std::min(panels, device.pool.threads() * (x.rows > 48 ? 3 : 1));
  const int dozens = CeilDiv(x.rows, 12);

  device.pool.ParallelFor(blocks * runs, [&](int task, int /*thread*/) {
    const Range share = Share(dozens, task / runs, blocks);
    const Range rows{share.begin * 12, std::min(share.end * 12, x.rows)};
    const Product product{.x = x.Rows(rows),
                          .panels = reinterpret_cast<const Word*>(matrix.weights.get()),
                          .bias = reinterpret_cast<const float*>(matrix.bias.get()),
                          .gated = gated,
                          .out = out.Rows(rows)};
    device.kernels.multiply(product, Share(panels, task % runs, runs));
  });
}

void EmbedPacked(CpuDevice& device, const Row* rows, const Matrix& table, int first_token,
                 Tensor out) {
  const int words = device.Words(table.inputs);
  const int per_word = sizeof(Word) / SizeOf(device.type);
  device.ForRows(out.rows, [&](int row) {
    float* to = out.Row<float>(row);
    const int64_t line = int64_t{rows[row].token} - first_token;
    if (line < 0 || line >= table.outputs) return std::fill(to, to + out.columns, 0.0F);
    const Word* from = reinterpret_cast<const Word*>(table.weights.get()) +
                       line / kPanelOutputs * words * kPanelOutputs + line % kPanelOutputs;
    for (int word = 0; word < words; ++word) {
      Convert(from + word * kPanelOutputs, device.type, to + word * per_word, DType::kF32,
              per_word);
    }
    for (int i = 0; i < out.columns; ++i) to[i] += 0.0F;
  });
}

}  // namespace longleaf
