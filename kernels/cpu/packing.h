// Lays weights out in panels; see vector_kernels.h.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cpu/cpu_device.h"

namespace longleaf {

// Each expert has as many panels, and they follow one another.
struct PanelLayout {
  static constexpr int kWordBits = 8 * sizeof(Word);

  PanelLayout(const MatrixShape& shape, DType type)
      : panels(CeilDiv(shape.outputs, shape.gating ? kPanelOutputs / 2 : kPanelOutputs)),
        words(RoundUp(shape.inputs * shape.format.Bits(type) / kWordBits, kStreams)),
        groups(shape.format.Groups(words * kWordBits / shape.format.Bits(type))),
        // A quarter of a page over, so that the streams fall in different sets.
        stream_words(RoundUp<int64_t>(FirstOutput(shape.experts) * (words / kStreams), 1024) +
                     256) {}

  int64_t FirstOutput(int expert) const { return int64_t{expert} * panels * kPanelOutputs; }
  // Where a word of an output's weights is.
  int64_t Place(int64_t output, int word) const {
    const int64_t line = output / kPanelOutputs * (words / kStreams) + word / kStreams;
    return word % kStreams * stream_words + line * kPanelOutputs + output % kPanelOutputs;
  }
  // Where the scale and the zero point of one of its groups are.
  int64_t GroupLane(int64_t output, int group) const {
    return (output / kPanelOutputs * groups + group) * kPanelOutputs + output % kPanelOutputs;
  }

  int panels;
  int words;  // For each output, here and below.
  int groups;
  int64_t stream_words;
};

// Packs matrices one after another, so that small ones share huge pages.
class MatrixPacker {
 public:
  explicit MatrixPacker(CpuDevice& device) : device_(device) {}

  absl::StatusOr<Matrix> Pack(const MatrixSource& source);

 private:
  void PackPanel(const MatrixSource& source, int expert, int panel, Matrix& matrix) const;
  // Zeroed.
  absl::StatusOr<Buffer> Take(int64_t bytes);

  CpuDevice& device_;
  std::shared_ptr<std::byte> arena_;
  std::span<std::byte> unused_;
};

// The weights of one output of an ordinary matrix of floats or int8, with -0 made 0.
void UnpackLine(const Matrix& matrix, DType type, int line, float* out);

}  // namespace longleaf
