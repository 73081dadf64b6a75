// The last kernel of a wave of retrieval.
#pragma once

#include "kernels/cuda/kv/visits.h"

namespace longleaf::cuda_kv {

// Joins the picks' partial results to the rows' results and log-sums, in a fixed order.
cudaError_t JoinPicks(Queue queue, const WaveParams& params);

}  // namespace longleaf::cuda_kv
