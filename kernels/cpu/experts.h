// Sends rows to their experts, and adds up what comes back.
#pragma once

#include "kernels/batch.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/experts.h"

namespace longleaf {

void RouteRows(CpuDevice& device, const Row* rows, Tensor logits, const Routing& routing,
               RouterTerms terms, const Routes& routes);
void SumChoices(CpuDevice& device, Tensor parts, const Routes& routes, Tensor out);

}  // namespace longleaf
