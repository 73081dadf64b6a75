// Attention over some of a member's keys, and the one way in which two such results are joined.
// Every rounding is spelt out, so that all kernels that join get the same bits.
#pragma once

#include "kernels/cuda/kv/lanes.cuh"

namespace longleaf::cuda_kv {

// Below every logit, yet finite: a member that has seen no key must not compute inf - inf.
inline constexpr float kNoLogit = -1e30F;

// A partial's outputs are sums of values weighted by 2^(logit - top); `sum` adds up those weights.
struct alignas(8) Weight {
  float top = kNoLogit;
  float sum = 0;

  __device__ __forceinline__ float LogSum() const { return __fadd_rn(top, log2f(sum)); }
  // Adding zero removes a negative zero, which could tell a masked key from a skipped one.
  __device__ __forceinline__ uint32_t Normalised(float first, float second) const {
    const float inverse = __fdividef(1, sum);
    return Pack(__fmaf_rn(first, inverse, 0), __fmaf_rn(second, inverse, 0));
  }
};

// Joining with an empty partial changes no bit, on either side.
class Join {
 public:
  __device__ __forceinline__ Join(Weight earlier, Weight later) {
    weight_.top = fmaxf(earlier.top, later.top);
    earlier_scale_ = Exp2(__fsub_rn(earlier.top, weight_.top));
    later_scale_ = Exp2(__fsub_rn(later.top, weight_.top));
    weight_.sum = (*this)(earlier.sum, later.sum);
  }

  __device__ __forceinline__ Weight weight() const { return weight_; }
  __device__ __forceinline__ float operator()(float earlier, float later) const {
    return __fmaf_rn(later, later_scale_, __fmul_rn(earlier, earlier_scale_));
  }

 private:
  Weight weight_;
  float earlier_scale_;
  float later_scale_;
};

// The scratch, seen as an array of partials.
struct Partials {
  Partials(Scratch scratch, int head_size)
      : outputs(scratch.data),
        weights(
            reinterpret_cast<Weight*>(scratch.data + scratch.size / (head_size + 2) * head_size)) {}

  float* outputs;
  Weight* weights;
};

// One thread's four channels of a member's result, as a merging kernel builds it.
struct Total {
  static constexpr int kChannels = 4;

  float4 output = {};
  Weight weight;

  // Joins `count` partials that lie `stride` apart, in order.
  __device__ __forceinline__ void Add(const Partials& partials, int64_t first, int count,
                                      int stride, int head_size, int channel) {
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const int64_t index = first + int64_t{i} * stride;
      const float4 part =
          *reinterpret_cast<const float4*>(partials.outputs + index * head_size + channel);
      const Join join(weight, partials.weights[index]);
      output = {join(output.x, part.x), join(output.y, part.y), join(output.z, part.z),
                join(output.w, part.w)};
      weight = join.weight();
    }
  }

  __device__ __forceinline__ uint2 Normalised() const {
    return {weight.Normalised(output.x, output.y), weight.Normalised(output.z, output.w)};
  }
};

}  // namespace longleaf::cuda_kv
