#pragma once

#include <cstdint>
#include <span>

#include "kernels/weight_format.h"

namespace longleaf {

// A view of weights in host memory, a row for each output. Slices cut the codes and their scales
// together, anywhere between rows and at any multiple of 16 columns.
struct WeightTensor {
  WeightTensor() = default;
  WeightTensor(Tensor floats);  // NOLINT(*-explicit-*)

  WeightTensor Rows(Range range) const;
  WeightTensor Columns(Range range) const;
  // Rows `first`, `first + 2` and so on.
  WeightTensor EveryOtherRow(int first) const;

  // These read the first row.

  // Without gaps. Of two nibbles, the low one comes first.
  const uint8_t* Codes() const;
  float RowScale() const {
    return format.quantized() && format.group == 0 ? factor * *scales : factor;
  }
  float GroupScale(int column) const { return scales[(first_column + column) / format.group]; }
  int ZeroPoint(int column) const;
  // Writes the weights themselves, as kF32 or kBF16.
  void Widen(DType to_type, void* to) const;
  // Writes them as int8 codes, and returns their scale.
  float Quantize(std::span<int8_t> codes) const;

  WeightFormat format;  // Never kInt8.
  int rows = 0;
  int columns = 0;
  int first_column = 0;  // Of the rows that the pointers below are to.
  const std::byte* data = nullptr;
  DType type = DType::kF32;  // Of floats.
  int64_t row_bytes = 0;
  const float* scales = nullptr;  // For each row: its groups', or without groups its own.
  const uint8_t* zero_points = nullptr;
  int64_t scale_stride = 0;  // From row to row, in both.
  float factor = 1;          // Multiplies every weight.
};

}  // namespace longleaf
