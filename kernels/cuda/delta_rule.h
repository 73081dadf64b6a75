// The kernels of linear attention, as kernels/linear_attention.h defines it.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/linear_attention.h"

namespace longleaf {

// Three kernels: the records, the recurrence, and the norm with its gate.
void QueueDeltaRule(CudaDevice& device, const StateMemory& memory, const StateBatch& batch,
                    const DeltaLayer& layer, const DeltaInputs& inputs, Tensor out);
// One kernel for all layers. `paths` is in device memory.
void QueueKeptPaths(CudaDevice& device, const StateMemory& memory, const KeptPath* paths,
                    int count);

}  // namespace longleaf
