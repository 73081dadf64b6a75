// Random weights in a checkpoint's formats, with a decoder that owes nothing to the runtime's.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "kernels/weight_tensor.h"

namespace longleaf {

// Every element with small and large groups, and every type of scale.
std::vector<WeightFormat> CodedFormats();
// Whether checkpoints have it, as codes.
bool IsCoded(const WeightFormat& format);
std::string NameOf(const WeightFormat& format);

class CodedWeights {
 public:
  // Scales have either sign and four bits, so that bf16 holds every weight.
  CodedWeights(std::mt19937& random, const WeightFormat& format, int rows, int columns);

  WeightTensor View() const;
  double Weight(int row, int column) const;
  // Row after row.
  std::vector<float> Weights() const;

  // E4M3's two NaNs become zeros.
  void SetCode(int row, int column, int code);
  float& Scale(int row, int column) { return scales_[GroupOf(row, column)]; }
  void set_factor(float factor) { factor_ = factor; }
  // Gives each row's last input the weight of its first.
  void RepeatFirstInput();

 private:
  int Code(int row, int column) const;
  int GroupOf(int row, int column) const;

  WeightFormat format_;
  int rows_;
  int columns_;
  int bits_;
  int groups_;  // In a row.
  float factor_ = 1;
  std::vector<uint8_t> bytes_;
  std::vector<float> scales_;
  std::vector<uint8_t> zero_points_;
};

}  // namespace longleaf
