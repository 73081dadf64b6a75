// One matmul as the kernels take it, and the arithmetic that they all keep to.
//
// The inputs (K) are cut into parts by their count alone. Each part is summed from zero, 16 inputs
// at a time and in order. The parts are added to zero, in order. Last come the line's scale, the
// bias and the gate. So no bit depends on the kernel, its tile, or the rows and outputs beside it.
#pragma once

#include "kernels/cuda/weights.h"
#include "kernels/experts.h"
#include "kernels/matrix.h"

namespace longleaf {

inline constexpr int kMaxParts = 4;
// A part is a multiple of this many bytes of a line, the most that a tile takes of it at once.
inline constexpr int kChunkBytes = 128;

inline int ChunkInputs(const WeightFormat& format) {
  return 8 * kChunkBytes / format.Bits(DType::kBF16);
}

// Parts let a narrow matmul fill the GPU. A gated one is wide, and has only one, because its
// fastest tiles have no registers for a second set of sums.
inline int PartInputs(const MatrixShape& shape) {
  return RoundUp(CeilDiv(shape.inputs, shape.gating ? 1 : kMaxParts), ChunkInputs(shape.format));
}

struct MatmulProblem {
  // As Backend::MultiplyRouted, or as Multiply if `routes` is empty. `out` has rows and columns.
  static MatmulProblem Of(Tensor x, const Matrix& weights, const Routes& routes, Tensor out) {
    return {.weights = weights.weights.get(),
            .scales = reinterpret_cast<const float*>(weights.scales.get()),
            .group_scales = reinterpret_cast<const uint32_t*>(weights.group_scales.get()),
            .bias = reinterpret_cast<const float*>(weights.bias.get()),
            .x = x,
            .out = out,
            .experts = weights.experts,
            .lines = CountLines(weights),
            .inputs = weights.inputs,
            .part_inputs = PartInputs(weights),
            .line_bytes = LineBytes(weights),
            .scale_layout = ScaleLayout::Of(weights),
            .element = weights.format.element,
            .gated = weights.gating.has_value(),
            .gating = weights.gating.value_or(Gating()),
            .routes = routes,
            .choices_per_x = out.rows / x.rows};
  }

  const void* weights;
  const float* scales;           // By expert and line, like the bias. Either may be null.
  const uint32_t* group_scales;  // Null unless the codes are widened.
  const float* bias;
  Tensor x;
  Tensor out;
  int experts;
  int lines;  // Rows of one expert's weights; a gated output has two.
  int inputs;
  int part_inputs;
  int line_bytes;
  ScaleLayout scale_layout;
  Element element;
  bool gated;
  Gating gating;
  Routes routes;
  int choices_per_x;  // Rows of `out` that read the same row of `x`.

  LONGLEAF_SHARED bool routed() const { return routes.starts != nullptr; }
  int chunk_inputs() const { return ChunkInputs({element}); }
  int parts() const { return inputs > 0 ? CeilDiv(inputs, part_inputs) : 1; }
};

}  // namespace longleaf
