// Weights: as a checkpoint has them, and as a back end keeps them.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/tensor.h"

namespace longleaf {

// Device memory, aligned to 256 bytes, with any contents.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Joins two products into g * sigmoid(slope * g) * (u + offset), where g is the gate's, at most
// `limit`, and u is the up projection's, within `limit` of 0. The defaults give SiLU(g) * u.
struct Gating {
  float slope = 1;
  float limit = INFINITY;
  float offset = 0;
};

// Weights of `outputs` by `inputs` for each expert; an ordinary matrix is one expert. `inputs` is a
// multiple of 16, and either may be 0 on a rank with nothing to do.
struct MatrixShape {
  int outputs = 0;  // With gating, a gate and its up projection count as one.
  int inputs = 0;
  int experts = 1;
  std::optional<Gating> gating;
  bool int8 = false;  // Each row of weights has its own scale; see int8.h.
};

// In the back end's own layout.
struct Matrix : MatrixShape {
  Buffer weights;
  Buffer scales;  // Null unless int8.
  Buffer bias;    // May be null.
};

// The tensors are on the host, and of any type.
struct MatrixSource {
  // For each expert, the parts whose rows are stacked; with gating, the gate and the up projection.
  std::vector<std::vector<Tensor>> experts;
  std::vector<float> bias;  // Empty, or a number for each output of one expert without gating.
  std::optional<Gating> gating;
  bool int8 = false;

  MatrixShape Shape() const;
  // Back ends lay a gated matrix out as `run` rows of the gate, as many of the up projection, and
  // so on. This gives row `line` of that order, or of the stack; past the end it has no rows.
  Tensor Line(int expert, int line, int run) const;
};

// Writes the codes of a tensor of one row, and returns their scale.
float QuantizeLine(Tensor line, std::span<int8_t> codes);

}  // namespace longleaf
