#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/step_inputs.h"

namespace longleaf {
namespace {

constexpr int kThreads = 128;

__device__ int ThreadIndex() { return static_cast<int>(blockIdx.x * kThreads + threadIdx.x); }

__global__ void EditPageTableKernel(PageRef* table, const PageTableEdit* edits, int count) {
  const int index = ThreadIndex();
  if (index < count) table[edits[index].entry] = edits[index].page;
}

__global__ void FillDrawnTokensKernel(Row* rows, int count, const Sampled* results) {
  const int row = ThreadIndex();
  if (row < count && rows[row].token < 0) rows[row].token = results[~rows[row].token].draws[0];
}

LaunchShape ThreadForEach(CudaDevice& device, int count) {
  return {
      .grid = dim3(CeilDiv(count, kThreads)), .block = dim3(kThreads), .stream = device.stream()};
}

}  // namespace

void QueueEditPageTable(CudaDevice& device, PageRef* table, const PageTableEdit* edits, int count) {
  if (count == 0) return;
  device.Check(Launch(EditPageTableKernel, ThreadForEach(device, count), table, edits, count),
               "editing a page table");
}

void QueueFillDrawnTokens(CudaDevice& device, Row* rows, int count, const Sampled* results) {
  if (count == 0) return;
  device.Check(Launch(FillDrawnTokensKernel, ThreadForEach(device, count), rows, count, results),
               "passing on sampled tokens");
}

}  // namespace longleaf
