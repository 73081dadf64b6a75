// Joins the partials of the segments whose parts were spread over tasks.
#pragma once

#include "kernels/cuda/kv/store.h"

namespace longleaf::cuda_kv {

struct AttendParams;

// Once on each device, before the first launch.
cudaError_t SetUpMerge(Queue queue);

cudaError_t MergeParts(Queue queue, const AttendParams& params);

}  // namespace longleaf::cuda_kv
