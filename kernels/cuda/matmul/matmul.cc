#include "kernels/cuda/matmul/matmul.h"

#include "base/check.h"
#include "base/status.h"
#include "kernels/cuda/row_ops.h"
#include "kernels/cuda/weights.h"

namespace longleaf {
namespace {

// So few rows wait only for the weights, and our own kernel saves the gate's launch.
constexpr int kMaxFusedRows = 16;

}  // namespace

absl::StatusOr<CudaMatmul> CudaMatmul::Create(CudaDevice& device, bool exact) {
  ASSIGN_OR_RETURN(MmaMatmul mma, MmaMatmul::Create(device));
  CudaMatmul matmul(device, std::move(mma));
  if (device.is_hopper()) {
    ASSIGN_OR_RETURN(matmul.ring_, RingMatmul::Create(device));
    ASSIGN_OR_RETURN(matmul.persistent_, PersistentMatmul::Create(device));
    matmul.widener_.emplace(device);
  }
  if (!exact) {
    ASSIGN_OR_RETURN(matmul.cublas_, CublasMatmul::Create(device));
  }
  return matmul;
}

absl::StatusOr<Matrix> CudaMatmul::LoadMatrix(const MatrixSource& source) {
  if (persistent_) RETURN_IF_ERROR(persistent_->PrepareFor(source.Shape()));
  if (widener_) RETURN_IF_ERROR(widener_->PrepareFor(source.Shape()));
  return UploadMatrix(*device_, source);
}

absl::Status CudaMatmul::Reserve(const WorkLimits& limits) {
  if (!cublas_) return absl::OkStatus();
  pairs_.reset();
  pair_count_ = int64_t{limits.rows} * GatedRows(limits.width);
  ASSIGN_OR_RETURN(pairs_, device_->Allocate(pair_count_ * SizeOf(DType::kBF16), "gated matmuls"));
  return absl::OkStatus();
}

void CudaMatmul::Multiply(Tensor x, const Matrix& weights, Tensor out) {
  QueueDense(x, weights, out, /*reader_adds=*/false);
}

PartialSums CudaMatmul::MultiplyInParts(Tensor x, const Matrix& weights, Tensor out) {
  // The bias comes after the last part, where no reader would add it.
  return QueueDense(x, weights, out, /*reader_adds=*/!weights.bias);
}

void CudaMatmul::MultiplyRouted(Tensor x, const Matrix& weights, const Routes& routes, Tensor out) {
  LONGLEAF_CHECK(out.columns == weights.outputs);
  LONGLEAF_CHECK(out.rows == x.rows || out.rows == x.rows * routes.per_row);
  if (x.rows > 0 && weights.outputs > 0) QueueTiles(MatmulProblem::Of(x, weights, routes, out));
}

PartialSums CudaMatmul::QueueDense(Tensor x, const Matrix& weights, Tensor out, bool reader_adds) {
  LONGLEAF_CHECK(out.columns == weights.outputs);
  LONGLEAF_CHECK(out.rows == x.rows && weights.experts == 1);
  if (x.rows == 0 || weights.outputs == 0) return out;
  const MatmulProblem problem = MatmulProblem::Of(x, weights, {}, out);
  const std::optional<RingPlan> plan =
      device_->hopper() ? PlanRing(problem, device_->multiprocessors(), reader_adds) : std::nullopt;
  if (plan) {
    const PartialSums sums = ring_->Queue(problem, *plan);
    if (reader_adds || sums.parts == 1) return sums;
    QueueSumParts(*device_, sums, problem.bias, out);
  } else if (!QueueOnCublas(x, weights, out)) {
    QueueTiles(problem);
  }
  return out;
}

bool CudaMatmul::QueueOnCublas(Tensor x, const Matrix& weights, Tensor out) {
  if (!cublas_ || weights.format.quantized() || weights.inputs == 0) return false;
  if (!weights.gating) return cublas_->Queue(x, weights, out);
  // Hopper's kernel is as fast as the library's, and has the gate for free.
  if (x.rows <= kMaxFusedRows || device_->hopper()) return false;
  if (weights.bias) return false;  // The library would want it in bf16, like the pairs.
  const int columns = CountLines(weights);
  LONGLEAF_CHECK(int64_t{x.rows} * columns <= pair_count_);
  const Tensor pairs{pairs_.get(), DType::kBF16, x.rows, columns, columns};
  if (!cublas_->Queue(x, weights, pairs)) return false;
  QueueGate(*device_, pairs, *weights.gating, out);
  return true;
}

void CudaMatmul::QueueTiles(const MatmulProblem& problem) {
  const auto queue_persistent = [&](const MatmulProblem& p) {
    persistent_->Queue(p, PlanPersistent(p, device_->multiprocessors()));
  };
  if (device_->hopper() && persistent_->Takes(problem)) {
    queue_persistent(problem);
  } else if (device_->hopper() && widener_->Takes(problem)) {
    widener_->Queue(problem, queue_persistent);
  } else {
    mma_.Queue(problem);
  }
}

}  // namespace longleaf
