#include "kernels/cuda/collective_kernels.h"
#include "kernels/cuda/ptx.cuh"

namespace longleaf {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockBytes = 4 * kThreads * sizeof(uint4);
constexpr int kBlockColumns = 4 * kThreads;

__device__ void Start(GpuStopwatch* stopwatch) { stopwatch->started = Nanoseconds(); }

__device__ void Stop(GpuStopwatch* stopwatch, int weight = 1) {
  // The clock can be set back.
  const uint64_t now = Nanoseconds();
  if (now > stopwatch->started) stopwatch->nanoseconds += (now - stopwatch->started) * weight;
}

__global__ void StartKernel(GpuStopwatch* stopwatch) { Start(stopwatch); }
__global__ void StopKernel(GpuStopwatch* stopwatch, int weight) { Stop(stopwatch, weight); }

__device__ bool IsFirstThread() {
  return (blockIdx.x | blockIdx.y | blockIdx.z | threadIdx.x) == 0;
}

// One warp, so that the flag crosses the bus once.
__global__ void EndBroadcastKernel(uint8_t* data, size_t bytes, const int* aborted,
                                   GpuStopwatch* stopwatch) {
  if (IsFirstThread()) Stop(stopwatch);
  if (!__syncthreads_or(*static_cast<const volatile int*>(aborted))) return;
  for (size_t i = threadIdx.x; i < bytes; i += blockDim.x) data[i] = 0xFF;
}

// Copies this block's piece of a row. Both sides are aligned to 16 bytes.
__device__ void CopyPiece(std::byte* to, const std::byte* from, int bytes) {
  const int begin = blockIdx.y * kBlockBytes;
  const int end = min(bytes, begin + kBlockBytes);
  for (int at = begin + threadIdx.x * 16; at < end; at += kThreads * 16) {
    if (at + 16 <= end) {
      *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
    } else {
      for (int i = at; i < end; ++i) to[i] = from[i];
    }
  }
}

// This block's row of one rank's share.
struct ShareRow {
  std::byte* columns;
  std::byte* slot;
  int bytes;
};

__device__ __forceinline__ ShareRow ShareOf(const GatherSlots& gather, int rank) {
  const Range range = gather.owned[rank];
  const int size = SizeOf(gather.whole.type);
  return {gather.whole.Row(blockIdx.x) + int64_t{range.begin} * size,
          gather.slots + (int64_t{rank} * gather.whole.rows + blockIdx.x) * gather.pitch,
          range.size() * size};
}

__global__ void __launch_bounds__(kThreads)
    PackKernel(GatherSlots gather, GpuStopwatch* stopwatch) {
  if (IsFirstThread()) Start(stopwatch);
  const ShareRow share = ShareOf(gather, gather.rank);
  CopyPiece(share.slot, share.columns, share.bytes);
}

__global__ void __launch_bounds__(kThreads)
    UnpackKernel(GatherSlots gather, GpuStopwatch* stopwatch) {
  const int other = blockIdx.z;
  const ShareRow share = ShareOf(gather, other < gather.rank ? other : other + 1);
  CopyPiece(share.columns, share.slot, share.bytes);
  if (IsFirstThread()) Stop(stopwatch);
}

// Over this block's piece of a row.
template <class Visit>
__device__ void ForEachColumn(int columns, Visit visit) {
#pragma unroll
  for (int offset = 0; offset < kBlockColumns; offset += kThreads) {
    const int column = blockIdx.y * kBlockColumns + offset + threadIdx.x;
    if (column < columns) visit(column);
  }
}

__global__ void __launch_bounds__(kThreads)
    NarrowKernel(Tensor from, Tensor to, GpuStopwatch* stopwatch) {
  if (IsFirstThread()) Start(stopwatch);
  const float* in = from.Row<float>(blockIdx.x);
  auto* out = to.Row<__nv_bfloat16>(blockIdx.x);
  ForEachColumn(to.columns, [&](int column) { out[column] = __float2bfloat16_rn(in[column]); });
}

__global__ void __launch_bounds__(kThreads)
    WidenKernel(Tensor from, Tensor to, GpuStopwatch* stopwatch) {
  const auto* in = from.Row<__nv_bfloat16>(blockIdx.x);
  float* out = to.Row<float>(blockIdx.x);
  ForEachColumn(to.columns, [&](int column) { out[column] = __bfloat162float(in[column]); });
  if (IsFirstThread()) Stop(stopwatch);
}

LaunchShape OverColumns(CudaDevice& device, Tensor tensor) {
  return {dim3(tensor.rows, CeilDiv(tensor.columns, kBlockColumns)), dim3(kThreads), 0,
          device.stream()};
}

LaunchShape OverShares(CudaDevice& device, const GatherSlots& gather, int shares) {
  return {dim3(gather.whole.rows, CeilDiv(gather.pitch, kBlockBytes), shares), dim3(kThreads), 0,
          device.stream()};
}

}  // namespace

void QueueStart(CudaDevice& device, GpuStopwatch* stopwatch) {
  device.Check(Launch(StartKernel, {.stream = device.stream()}, stopwatch), "reading the clock");
}

void QueueStop(CudaDevice& device, GpuStopwatch* stopwatch, int weight) {
  device.Check(Launch(StopKernel, {.stream = device.stream()}, stopwatch, weight),
               "reading the clock");
}

void QueueEndOfBroadcast(CudaDevice& device, void* data, size_t bytes, const int* aborted,
                         GpuStopwatch* stopwatch) {
  device.Check(Launch(EndBroadcastKernel, {.block = dim3(32), .stream = device.stream()},
                      static_cast<uint8_t*>(data), bytes, aborted, stopwatch),
               "ending a broadcast");
}

void QueuePack(CudaDevice& device, const GatherSlots& gather, GpuStopwatch* stopwatch) {
  device.Check(Launch(PackKernel, OverShares(device, gather, 1), gather, stopwatch),
               "packing columns");
}

void QueueUnpack(CudaDevice& device, const GatherSlots& gather, GpuStopwatch* stopwatch) {
  device.Check(
      Launch(UnpackKernel, OverShares(device, gather, gather.ranks - 1), gather, stopwatch),
      "unpacking columns");
}

void QueueNarrow(CudaDevice& device, Tensor from, Tensor to, GpuStopwatch* stopwatch) {
  device.Check(Launch(NarrowKernel, OverColumns(device, to), from, to, stopwatch),
               "converting to bf16");
}

void QueueWiden(CudaDevice& device, Tensor from, Tensor to, GpuStopwatch* stopwatch) {
  device.Check(Launch(WidenKernel, OverColumns(device, to), from, to, stopwatch),
               "converting from bf16");
}

}  // namespace longleaf
