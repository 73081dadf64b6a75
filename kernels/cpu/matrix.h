// Weights in panels, and the ops that read them.
#pragma once

#include <memory>
#include <span>

#include "kernels/backend.h"
#include "kernels/cpu/cpu_device.h"

namespace longleaf {

// Packs matrices one after another, so that small ones share huge pages.
class MatrixPacker {
 public:
  explicit MatrixPacker(CpuDevice& device) : device_(device) {}

  absl::StatusOr<Matrix> Pack(std::span<const Tensor> parts, std::span<const float> bias);
  absl::StatusOr<Matrix> PackGated(Tensor gate, Tensor up);

 private:
  // `source(line)` is the one-row tensor for that output of the panels, or one with no data.
  absl::StatusOr<Buffer> PackPanels(int panels, int inputs, absl::FunctionRef<Tensor(int)> source);
  absl::StatusOr<Buffer> Take(int64_t bytes);

  CpuDevice& device_;
  std::shared_ptr<std::byte> arena_;
  std::span<std::byte> unused_;
};

void MultiplyPacked(CpuDevice& device, Tensor x, const Matrix& matrix, bool gated, Tensor out);
void EmbedPacked(CpuDevice& device, const Row* rows, const Matrix& table, int first_token,
                 Tensor out);

}  // namespace longleaf
