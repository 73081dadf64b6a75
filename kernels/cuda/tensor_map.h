// Tensor maps, which tell Hopper's TMA where a tensor lies and what box each copy moves.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace longleaf {

struct TensorDimension {
  int64_t size;
  int box;                   // At most 256.
  int64_t stride_bytes = 0;  // A multiple of 16. The first dimension is dense, and has none.
};

// `data` is aligned to 16 bytes, and the fastest dimension comes first. `swizzle_bytes` is 0, or
// the bytes in a row of the box: 32, 64 or 128. It touches no memory, so a capture may call it.
absl::StatusOr<CUtensorMap> EncodeTensorMap(
    const void* data, CUtensorMapDataType type, absl::Span<const TensorDimension> dimensions,
    int swizzle_bytes, CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B);

}  // namespace longleaf
