// Ops that complete a step's inputs on the device, as kernels/backend.h defines them.
#pragma once

#include "kernels/cuda/device.h"

namespace longleaf {

void QueueEditPageTable(CudaDevice& device, PageRef* table, const PageTableEdit* edits, int count);
void QueueFillDrawnTokens(CudaDevice& device, Row* rows, int count, const Sampled* results);

}  // namespace longleaf
