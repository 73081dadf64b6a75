#include "kernels/cuda/tensor_map.h"

#include <cuda_runtime.h>

#include <string>

#include "absl/strings/str_format.h"

namespace longleaf {
namespace {

constexpr size_t kMaxRank = 5;

using Encoder = decltype(&cuTensorMapEncodeTiled);

// Through the runtime, because linking the driver would stop the program where there is none.
Encoder FindEncoder() {
  void* entry = nullptr;
  const cudaError_t error = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry,
                                                             12000, cudaEnableDefault, nullptr);
  return error == cudaSuccess ? reinterpret_cast<Encoder>(entry) : nullptr;
}

CUtensorMapSwizzle SwizzleMode(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

absl::StatusOr<CUtensorMap> EncodeTensorMap(const void* data, CUtensorMapDataType type,
                                            absl::Span<const TensorDimension> dimensions,
                                            int swizzle_bytes, CUtensorMapL2promotion promotion) {
  static const Encoder encode = FindEncoder();
  if (encode == nullptr) return absl::UnavailableError("the NVIDIA driver has no tensor maps");
  cuuint64_t sizes[kMaxRank];
  cuuint64_t strides[kMaxRank];
  cuuint32_t box[kMaxRank];
  constexpr cuuint32_t kSteps[kMaxRank] = {1, 1, 1, 1, 1};
  // The driver refuses a higher rank.
  for (size_t i = 0; i < dimensions.size() && i < kMaxRank; ++i) {
    sizes[i] = dimensions[i].size;
    strides[i] = dimensions[i].stride_bytes;
    box[i] = dimensions[i].box;
  }
  CUtensorMap map;
  const CUresult result =
      encode(&map, type, dimensions.size(), const_cast<void*>(data), sizes, strides + 1, box,
             kSteps, CU_TENSOR_MAP_INTERLEAVE_NONE, SwizzleMode(swizzle_bytes), promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return map;
  std::string why = absl::StrFormat("CUDA error %d encoding a tensor map at %p", result, data);
  for (const auto& [size, box_size, stride] : dimensions) {
    absl::StrAppendFormat(&why, ", (size %d, box %d, stride %d)", size, box_size, stride);
  }
  return absl::InternalError(why);
}

}  // namespace longleaf
