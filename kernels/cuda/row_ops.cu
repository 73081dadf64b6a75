#include <algorithm>

#include "base/check.h"
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/row_ops.h"
#include "kernels/cuda/weights.h"

namespace longleaf {
namespace {

using Bf16 = __nv_bfloat16;

// Calls `visit` with the first column of each of this thread's octets.
template <class Visit>
__device__ void ForEachOctet(int columns, Visit visit) {
  const int step = static_cast<int>(blockDim.x) * Octet::kSize;
  for (int i = static_cast<int>(threadIdx.x) * Octet::kSize; i < columns; i += step) visit(i);
}

// With `scales`, the table holds codes.
__global__ void __launch_bounds__(kMaxBlockThreads)
    EmbedKernel(const Row* rows, const void* table, const float* scales, Range tokens, Tensor out) {
  const int line = rows[blockIdx.x].token - tokens.begin;
  const bool held = line >= 0 && line < tokens.size();
  const int64_t first = int64_t{line} * out.columns;
  ForEachOctet(out.columns, [&](int column) {
    Octet v = {};
    if (held && scales == nullptr) {
      v = LoadOctet(static_cast<const Bf16*>(table) + first + column);
    } else if (held) {
      const int8_t* codes = static_cast<const int8_t*>(table) + first + PlaceOfCode(column);
      for (int i = 0; i < Octet::kSize; ++i)
        v[i] = scales[line] * static_cast<float>(codes[PlaceOfCode(i)]);
    }
    for (float& value : v.values) value = __fadd_rn(0, value);
    StoreOctet(out.Row<float>(blockIdx.x) + column, v);
  });
}

// A thread keeps its first octet and those gains in registers. Up to 8,192 columns it has no other,
// and so waits for memory only once.
__global__ void __launch_bounds__(kMaxBlockThreads)
    AddAndNormKernel(Tensor residual, Tensor delta, const float* gain, float epsilon, Tensor x) {
  float* row = residual.Row<float>(blockIdx.x);
  const int first = static_cast<int>(threadIdx.x) * Octet::kSize;
  Octet first_values = {};
  const Octet first_gains = first < residual.columns ? LoadOctet(gain + first) : Octet();
  float squares = 0;
  ForEachOctet(residual.columns, [&](int column) {
    Octet v = LoadOctet(row + column);
    if (delta.data != nullptr) {
      const Octet change = LoadOctet(delta.Row<float>(blockIdx.x) + column);
      for (int i = 0; i < Octet::kSize; ++i) v[i] += change[i];
      StoreOctet(row + column, v);
    }
    for (const float value : v.values) squares = fmaf(value, value, squares);
    if (column == first) first_values = v;
  });
  squares = BlockReduce(squares, Plus(), 0.0F, Smem<ReduceScratch>());
  const float scale = rsqrtf(squares / static_cast<float>(residual.columns) + epsilon);
  ForEachOctet(residual.columns, [&](int column) {
    Octet v = column == first ? first_values : LoadOctet(row + column);
    const Octet gains = column == first ? first_gains : LoadOctet(gain + column);
    for (int i = 0; i < Octet::kSize; ++i) v[i] = v[i] * scale * gains[i];
    StoreOctet(x.Row<Bf16>(blockIdx.x) + column, v);
  });
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    PickRowsKernel(Tensor from, const int32_t* picks, Tensor to) {
  const uint4* source = from.Row<uint4>(picks[blockIdx.x]);
  ForEachOctet(to.columns, [&](int column) {
    to.Row<uint4>(blockIdx.x)[column / Octet::kSize] = source[column / Octet::kSize];
  });
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    SumRoutedKernel(Tensor parts, Routes routes, Tensor out) {
  const int first = static_cast<int>(blockIdx.x) * routes.per_row;
  const int end = routes.experts[first] < 0 ? first : first + routes.per_row;
  ForEachOctet(out.columns, [&](int column) {
    Octet sum = {};
#pragma unroll 4
    for (int choice = first; choice < end; ++choice) {
      const Octet part = LoadOctet(parts.Row<float>(choice) + column);
      for (int i = 0; i < Octet::kSize; ++i) sum[i] = fmaf(routes.weights[choice], part[i], sum[i]);
    }
    StoreOctet(out.Row<float>(blockIdx.x) + column, sum);
  });
}

constexpr int kGateThreads = 256;

__global__ void __launch_bounds__(kGateThreads)
    GateKernel(Tensor pairs, Gating gating, Tensor out) {
  static_assert(kGateRun == Octet::kSize);
  const int column = static_cast<int>(blockIdx.y * kGateThreads + threadIdx.x) * kGateRun;
  if (column >= out.columns) return;
  const Bf16* pair = pairs.Row<Bf16>(blockIdx.x) + 2 * column;
  Octet v = LoadOctet(pair);
  const Octet up = LoadOctet(pair + kGateRun);
  for (int i = 0; i < kGateRun; ++i) v[i] = Gate(v[i], up[i], gating);
  Bf16* to = out.Row<Bf16>(blockIdx.x) + column;
  if (column + kGateRun <= out.columns) return StoreOctet(to, v);
#pragma unroll
  for (int i = 0; i < kGateRun; ++i) {
    if (column + i < out.columns) to[i] = __float2bfloat16(v[i]);
  }
}

// A block for each row. Its size follows the columns alone, and with it the order of a row's sum.
template <class... Params>
void LaunchOverRows(CudaDevice& device, void (*kernel)(Params...), Tensor rows, const char* what,
                    std::type_identity_t<Params>... args) {
  if (rows.rows == 0 || rows.columns == 0) return;
  LONGLEAF_CHECK(rows.columns % Octet::kSize == 0);
  const int threads =
      std::min(RoundUp(rows.columns / Octet::kSize, kWarpThreads), kMaxBlockThreads);
  const LaunchShape shape{dim3(rows.rows), dim3(threads), sizeof(ReduceScratch), device.stream()};
  device.Check(Launch(kernel, shape, args...), what);
}

}  // namespace

void QueueEmbed(CudaDevice& device, const Row* rows, const Matrix& table, int first_token,
                Tensor out) {
  LONGLEAF_CHECK(table.outputs == 0 || table.inputs == out.columns);
  LaunchOverRows(device, EmbedKernel, out, "embedding tokens", rows, table.weights.get(),
                 reinterpret_cast<const float*>(table.scales.get()),
                 Range{first_token, first_token + table.outputs}, out);
}

void QueueAddAndNorm(CudaDevice& device, Tensor residual, Tensor delta, const float* gain,
                     float epsilon, Tensor x) {
  LaunchOverRows(device, AddAndNormKernel, residual, "normalising rows", residual, delta, gain,
                 epsilon, x);
}

void QueuePickRows(CudaDevice& device, Tensor from, const int32_t* picks, Tensor to) {
  LaunchOverRows(device, PickRowsKernel, to, "picking rows", from, picks, to);
}

void QueueSumRouted(CudaDevice& device, Tensor parts, const Routes& routes, Tensor out) {
  LaunchOverRows(device, SumRoutedKernel, out, "summing the experts' results", parts, routes, out);
}

void QueueGate(CudaDevice& device, Tensor pairs, const Gating& gating, Tensor out) {
  const dim3 grid(out.rows, CeilDiv(out.columns, kGateThreads * kGateRun));
  device.Check(
      Launch(GateKernel, {grid, dim3(kGateThreads), 0, device.stream()}, pairs, gating, out),
      "applying the gate");
}

}  // namespace longleaf
