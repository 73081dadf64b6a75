#include "kernels/cpu/packing.h"

#include <array>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/cpu/machine.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

// Flips a word of codes between signed and biased.
constexpr Word kCodeBiases = Word{kCodeBias} * 0x01010101;

}  // namespace

absl::StatusOr<Matrix> MatrixPacker::Pack(const MatrixSource& source) {
  Matrix matrix{source.Shape()};
  const PanelLayout layout(matrix, device_.type);
  const int64_t lines = layout.FirstOutput(matrix.experts);
  ASSIGN_OR_RETURN(matrix.weights, Take(kStreams * layout.stream_words * sizeof(Word)));
  if (matrix.int8) {
    ASSIGN_OR_RETURN(matrix.scales, Take(lines * sizeof(float)));
  }
  if (!source.bias.empty()) {
    ASSIGN_OR_RETURN(matrix.bias, Take(lines * sizeof(float)));
    std::memcpy(matrix.bias.get(), source.bias.data(), std::span(source.bias).size_bytes());
  }
  const int panels = layout.words > 0 ? matrix.experts * layout.panels : 0;
  const int tasks = std::min(panels, device_.pool.threads());
  device_.pool.ParallelFor(tasks, [&](int task, int /*thread*/) {
    const Range mine = Share(panels, task, tasks);
    for (int panel = mine.begin; panel < mine.end; ++panel) {
      PackPanel(source, panel / layout.panels, panel % layout.panels, matrix);
    }
  });
  return matrix;
}

void MatrixPacker::PackPanel(const MatrixSource& source, int expert, int panel,
                             Matrix& matrix) const {
  const PanelLayout layout(matrix, device_.type);
  std::vector<Word> words(layout.words);
  for (int own = panel * kPanelOutputs; own < (panel + 1) * kPanelOutputs; ++own) {
    const Tensor row = source.Line(expert, own, kPanelOutputs / 2);
    if (row.rows == 0) continue;
    const int64_t line = layout.FirstOutput(expert) + own;
    if (matrix.int8) {
      reinterpret_cast<float*>(matrix.scales.get())[line] =
          QuantizeLine(row, std::span(reinterpret_cast<int8_t*>(words.data()), matrix.inputs));
      for (Word& word : words) word ^= kCodeBiases;
    } else {
      Convert(row.data, row.type, words.data(), device_.type, matrix.inputs);
    }
    for (int stream = 0; stream < kStreams; ++stream) {
      Word* to = reinterpret_cast<Word*>(matrix.weights.get()) + layout.Place(line, stream);
      for (size_t word = stream; word < words.size(); word += kStreams, to += kPanelOutputs)
        *to = words[word];
    }
  }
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

void UnpackLine(const Matrix& matrix, DType type, int line, float* out) {
  const PanelLayout layout(matrix, type);
  const int per_word = matrix.inputs / layout.words;
  for (int word = 0; word < layout.words; ++word) {
    const Word* from =
        reinterpret_cast<const Word*>(matrix.weights.get()) + layout.Place(line, word);
    float* to = out + word * per_word;
    if (matrix.int8) {
      const float scale = reinterpret_cast<const float*>(matrix.scales.get())[line];
      const auto codes = std::bit_cast<std::array<int8_t, sizeof(Word)>>(*from ^ kCodeBiases);
      std::ranges::transform(codes, to, [&](int8_t code) { return code * scale; });
    } else {
      Convert(from, type, to, DType::kF32, per_word);
    }
  }
  for (int i = 0; i < matrix.inputs; ++i) out[i] += 0.0F;
}

}  // namespace longleaf
