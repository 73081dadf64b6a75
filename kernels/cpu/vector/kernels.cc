// Compiled once for each kernel path; LONGLEAF_KERNEL_PATH names the function that it defines.
#include "kernels/cpu/vector/attention.h"
#include "kernels/cpu/vector/multiply.h"
#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/sketch.h"

namespace longleaf {
namespace {

template <class T>
constexpr VectorKernels kKernels = {
    .multiply = Multiply<T>,
    .add_and_norm = AddAndNorm<T>,
    .narrow = Narrow<T>,
    .norm = Norm,
    .rotate = Rotate<T>,
    .fold = Fold<T>,
    .merge = Merge,
    .score = Score<T>,
    .score_sketches = ScoreSketches<T>,
    .peak = Peak,
    .exponentiate = Exponentiate,
    .add_scaled = AddScaled,
    .find_above = FindAbove,
};

}  // namespace

const VectorKernels& LONGLEAF_KERNEL_PATH(DType type) {
  return type == DType::kF32 ? kKernels<float> : kKernels<BF16>;
}

}  // namespace longleaf
