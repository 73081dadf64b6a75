#include "kernels/cpu/packing.h"

#include <array>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/cpu/machine.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

constexpr int kGateRun = kPanelOutputs / 2;
// Flips a word of codes between signed and biased.
constexpr Word kCodeBiases = Word{kCodeBias} * 0x01010101;

// Trades the bits of `mask` with those `distance` above them.
Word Trade(Word word, Word mask, int distance) {
  const Word difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

// Puts the even inputs' codes in a word's low half and the odd ones' in its high half, so that one
// shift gives a pair.
void SplitEvenFromOdd(std::span<Word> words, int bits) {
  const Word nibbles = bits == 4 ? 0x00F000F0 : 0;
  for (Word& word : words) word = Trade(Trade(word, nibbles, 4), 0x0000FF00, 8);
}

// Returns the row's scale.
float EncodeRow(const WeightTensor& row, const WeightFormat& format, DType type,
                std::span<Word> words) {
  if (!format.quantized()) {
    row.Widen(type, words.data());
    return 1;
  }
  if (format.element == Element::kInt8) {
    const float scale =
        row.Quantize({reinterpret_cast<int8_t*>(words.data()), static_cast<size_t>(row.columns)});
    for (Word& word : words) word ^= kCodeBiases;
    return scale;
  }
  std::ranges::fill(words, 0);
  std::memcpy(words.data(), row.Codes(), row.columns * format.Bits(type) / 8);
  SplitEvenFromOdd(words, format.Bits(type));
  return row.RowScale();
}

void PackGroups(const WeightTensor& row, const PanelLayout& layout, int64_t line, Matrix& matrix) {
  const WeightFormat& format = matrix.format;
  for (int group = 0; group < format.Groups(row.columns); ++group) {
    const int64_t lane = layout.GroupLane(line, group);
    const float scale = row.GroupScale(group * format.group);
    Convert(&scale, DType::kF32, matrix.group_scales.get() + lane * SizeOf(format.scale_type),
            format.scale_type, 1);
    if (format.zero_points) {
      matrix.zero_points.get()[lane] = static_cast<std::byte>(row.ZeroPoint(group * format.group));
    }
  }
}

}  // namespace

absl::StatusOr<Matrix> MatrixPacker::Pack(const MatrixSource& source) {
  Matrix matrix{source.Shape()};
  const WeightFormat& format = matrix.format;
  const PanelLayout layout(matrix, device_.type);
  const int64_t lines = layout.FirstOutput(matrix.experts);
  ASSIGN_OR_RETURN(matrix.weights, Take(kStreams * layout.stream_words * sizeof(Word)));
  if (format.quantized()) {
    ASSIGN_OR_RETURN(matrix.scales, Take(lines * sizeof(float)));
  }
  if (format.group > 0) {
    ASSIGN_OR_RETURN(matrix.group_scales, Take(lines * layout.groups * SizeOf(format.scale_type)));
  }
  if (format.zero_points) {
    ASSIGN_OR_RETURN(matrix.zero_points, Take(lines * layout.groups));
  }
  if (!source.bias.empty()) {
    ASSIGN_OR_RETURN(matrix.bias, Take(lines * sizeof(float)));
  }
  const int panels = matrix.experts * layout.panels;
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
  const auto floats = [](const Buffer& buffer) { return reinterpret_cast<float*>(buffer.get()); };
  std::vector<Word> words(layout.words);
  for (int own = panel * kPanelOutputs; own < (panel + 1) * kPanelOutputs; ++own) {
    const WeightTensor row = source.Line(expert, own, kGateRun);
    const int64_t line = layout.FirstOutput(expert) + own;
    if (matrix.bias) floats(matrix.bias)[line] = source.BiasOf(expert, own, kGateRun);
    if (row.rows == 0 || row.columns == 0) continue;
    const float scale = EncodeRow(row, matrix.format, device_.type, words);
    if (matrix.scales) floats(matrix.scales)[line] = scale;
    PackGroups(row, layout, line, matrix);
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
    if (matrix.format.quantized()) {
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
