#include <algorithm>

#include "base/check.h"
#include "base/status.h"
#include "kernels/cuda/matmul/ring.h"
#include "kernels/cuda/matmul/ring_kernel.cuh"
#include "kernels/cuda/tensor_map.h"

namespace longleaf {
namespace {

// Bytes for each block. Behind an unlimited burst of loads, a norm took four times as long.
constexpr int kRingBytes = 200 << 10;
constexpr int kEarlyWindowBytes = 32 << 10;
constexpr int kWindowBytes = 64 << 10;
// Room for the barriers, and for the 32 lines that wgmma may read past the last stage's weights.
constexpr int kTailBytes = 32 * kChunkBytes;
static_assert(sizeof(ring::Barriers) <= kTailBytes);

struct Variant {
  int rows;
  int chunks;
  void (*kernel)(ring::Params);
};

template <int kRows, int kChunks>
constexpr Variant kVariant = {kRows, kChunks, ring::Kernel<ring::Tile<kRows, kChunks>>};

const Variant kVariants[] = {kVariant<8, 1>,  kVariant<8, 2>,  kVariant<8, 4>,  kVariant<16, 1>,
                             kVariant<16, 2>, kVariant<16, 4>, kVariant<32, 1>, kVariant<32, 2>,
                             kVariant<32, 4>, kVariant<64, 1>, kVariant<64, 2>};

// A box lands as [chunk][line][128 bytes], swizzled.
absl::StatusOr<CUtensorMap> MapChunks(const void* data, int lines, int inputs, int64_t stride,
                                      int box_lines, int box_chunks) {
  constexpr int kWords = kChunkBytes / 4;
  return EncodeTensorMap(data, CU_TENSOR_MAP_DATA_TYPE_UINT32,
                         {{kWords, kWords},
                          {lines, box_lines, 2 * stride},
                          {2 * inputs / kChunkBytes, box_chunks, kChunkBytes}},
                         kChunkBytes);
}

absl::Status LaunchRing(CudaDevice& device, const MatmulProblem& p, const RingPlan& plan,
                        const PartialSums& out) {
  const Variant* variant = std::ranges::find_if(kVariants, [&](const Variant& v) {
    return v.rows == plan.tile_rows && v.chunks == plan.chunks;
  });
  LONGLEAF_CHECK(variant != std::end(kVariants));
  const int weight_bytes = plan.chunks * plan.tile_lines * kChunkBytes;
  const int stage_bytes = weight_bytes + plan.chunks * plan.tile_rows * kChunkBytes;
  const int stages = std::min(kRingBytes / stage_bytes, ring::kMaxStages);
  const auto steps = [&](int bytes) { return (bytes + weight_bytes / 2) / weight_bytes; };
  ring::Params params{.bias = plan.planes == 1 ? p.bias : nullptr,
                      .out = out.data,
                      .row_stride = static_cast<int>(out.stride),
                      .plane_stride = static_cast<int>(out.part_stride),
                      .rows = out.rows,
                      .columns = out.columns,
                      .lines = p.lines,
                      .tile_lines = plan.tile_lines,
                      .part_steps = 2 * p.part_inputs / (plan.chunks * kChunkBytes),
                      .stages = stages,
                      .early_window = std::clamp(steps(kEarlyWindowBytes), 1, stages),
                      .window = std::clamp(steps(kWindowBytes), 2, stages),
                      .parts = p.parts() / plan.planes,
                      .gated = p.gated,
                      .gating = p.gating};
  ASSIGN_OR_RETURN(params.weights,
                   MapChunks(p.weights, p.lines, p.inputs, p.inputs, plan.tile_lines, plan.chunks));
  ASSIGN_OR_RETURN(
      params.x, MapChunks(p.x.data, p.x.rows, p.inputs, p.x.stride, plan.tile_rows, plan.chunks));
  const LaunchShape shape{
      .grid = dim3(plan.blocks, plan.planes, CeilDiv(p.out.rows, plan.tile_rows)),
      .block = dim3((ring::ConsumerWarps(plan.tile_lines) + 2) * kWarpThreads),
      .smem = static_cast<size_t>(stages * stage_bytes + kTailBytes),
      .stream = device.stream(),
      .dependent = true};
  return CudaStatus(Launch(variant->kernel, shape, params), "multiplying matrices");
}

}  // namespace

absl::StatusOr<RingMatmul> RingMatmul::Create(CudaDevice& device) {
  for (const Variant& variant : kVariants) {
    RETURN_IF_ERROR(device.AllowSmem(variant.kernel, kRingBytes + kTailBytes));
  }
  ASSIGN_OR_RETURN(Buffer planes,
                   device.Allocate(MaxPlaneBytes(device.multiprocessors()), "partial sums"));
  return RingMatmul(device, std::move(planes));
}

PartialSums RingMatmul::Queue(const MatmulProblem& problem, const RingPlan& plan) {
  PartialSums out = problem.out;
  if (plan.planes > 1) {
    out.data = planes_.get();
    out.stride = PlaneStride(problem);
    out.parts = plan.planes;
    out.part_stride = out.rows * out.stride;
    LONGLEAF_CHECK(out.parts * out.part_stride * 4 <= MaxPlaneBytes(device_->multiprocessors()));
  }
  device_->Check(LaunchRing(*device_, problem, plan, out));
  return out;
}

}  // namespace longleaf
