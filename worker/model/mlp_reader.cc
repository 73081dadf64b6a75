#include "worker/model/mlp_reader.h"

namespace longleaf {
namespace {

Linear EveryOtherRow(const Linear& linear, int first) {
  Linear half{linear.weights.EveryOtherRow(first)};
  for (size_t row = first; row < linear.bias.size(); row += 2)
    half.bias.push_back(linear.bias[row]);
  return half;
}

Mlp Unfuse(const Linear& both, Linear down, bool interleaved = false) {
  if (interleaved) return {EveryOtherRow(both, 0), EveryOtherRow(both, 1), std::move(down)};
  const int rows = both.weights.rows;
  return {both.Rows(Share(rows, 0, 2)), both.Rows(Share(rows, 1, 2)), std::move(down)};
}

// One projection of every expert, from the tensor that has them all.
absl::StatusOr<std::vector<Linear>> ReadStack(WeightReader& reader, MatrixName matrix,
                                              bool biased) {
  std::vector<float> biases;
  if (biased) {
    ASSIGN_OR_RETURN(
        biases, reader.checkpoint().Floats(matrix.name + "_bias", {matrix.experts, matrix.rows}));
  }
  std::vector<Linear> stack(matrix.experts);
  for (Linear& linear : stack) {
    ASSIGN_OR_RETURN(linear.weights, reader.Read(matrix));
    if (biased)
      linear.bias.assign(&biases[matrix.expert * matrix.rows],
                         &biases[matrix.expert * matrix.rows] + matrix.rows);
    ++matrix.expert;
  }
  return stack;
}

absl::StatusOr<std::vector<Mlp>> ReadStackedExperts(WeightReader& reader, const std::string& prefix,
                                                    const ModelSpec& spec) {
  const int count = spec.experts.routing.routed;
  MatrixName both{.name = prefix + "gate_up_proj",
                  .rows = 2 * spec.experts.width,
                  .columns = spec.width,
                  .experts = count};
  MatrixName down{.name = prefix + "down_proj",
                  .rows = spec.width,
                  .columns = spec.experts.width,
                  .experts = count};
  // At most one of the two is square, so the other tells.
  const auto looks_transposed = [&](const MatrixName& matrix) {
    return matrix.rows != matrix.columns &&
           reader.checkpoint().ShapeOf(matrix.name) ==
               std::vector<int64_t>{count, matrix.columns, matrix.rows};
  };
  both.transposed = down.transposed = looks_transposed(both) || looks_transposed(down);
  ASSIGN_OR_RETURN(const std::vector<Linear> boths, ReadStack(reader, both, spec.experts.biases));
  ASSIGN_OR_RETURN(const std::vector<Linear> downs, ReadStack(reader, down, spec.experts.biases));
  std::vector<Mlp> experts;
  for (int expert = 0; expert < count; ++expert) {
    experts.push_back(Unfuse(boths[expert], downs[expert], spec.tensors.interleaved_experts));
  }
  return experts;
}

}  // namespace

absl::StatusOr<Mlp> ReadMlp(WeightReader& reader, const std::string& prefix, int width, int hidden,
                            bool biased) {
  Mlp mlp;
  if (reader.Has(prefix + "gate_up_proj.weight")) {
    ASSIGN_OR_RETURN(const Linear both,
                     reader.ReadLinear(prefix + "gate_up_proj.", 2 * hidden, width, biased));
    mlp = Unfuse(both, {});
  } else {
    ASSIGN_OR_RETURN(mlp.gate, reader.ReadLinear(prefix + "gate_proj.", hidden, width, biased));
    ASSIGN_OR_RETURN(mlp.up, reader.ReadLinear(prefix + "up_proj.", hidden, width, biased));
  }
  ASSIGN_OR_RETURN(mlp.down, reader.ReadLinear(prefix + "down_proj.", width, hidden, biased));
  return mlp;
}

absl::StatusOr<std::vector<Mlp>> ReadExperts(WeightReader& reader, const std::string& prefix,
                                             const ModelSpec& spec) {
  const auto& [routing, hidden, shared_width, biased] = spec.experts;
  const std::string routed = prefix + spec.tensors.experts;
  std::vector<Mlp> experts;
  if (reader.Has(routed + "gate_up_proj")) {
    ASSIGN_OR_RETURN(experts, ReadStackedExperts(reader, routed, spec));
  }
  while (std::ssize(experts) < routing.routed) {
    const std::string own = Cat(routed, experts.size(), ".");
    ASSIGN_OR_RETURN(experts.emplace_back(), ReadMlp(reader, own, spec.width, hidden, biased));
  }
  if (shared_width == 0) return experts;
  ASSIGN_OR_RETURN(const Mlp shared,
                   ReadMlp(reader, prefix + spec.tensors.shared_expert, spec.width, shared_width));
  // An MLP is a sum over its hidden units, to which units of zeros add nothing.
  for (int first = 0; first < shared_width; first += hidden) {
    const Range units{first, std::min(first + hidden, shared_width)};
    Mlp& piece = experts.emplace_back(
        Mlp{shared.gate.Rows(units), shared.up.Rows(units), {shared.down.weights.Columns(units)}});
    if (units.size() == hidden) continue;
    piece.gate.weights = reader.Widened(piece.gate.weights, hidden, spec.width);
    piece.up.weights = reader.Widened(piece.up.weights, hidden, spec.width);
    piece.down.weights = reader.Widened(piece.down.weights, spec.width, hidden);
  }
  return experts;
}

}  // namespace longleaf
