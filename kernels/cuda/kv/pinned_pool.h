// The host tier's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"

namespace longleaf::cuda_kv {

// Pinned, mapped pages, near the GPU where the system says which memory that is. cudaHostAlloc
// would take half a second for each GiB; huge pages touched by many threads take far less.
// Destroy it only when no queued work uses it.
class PinnedPool {
 public:
  // `page_bytes` is a multiple of 4,096. No page straddles two registrations, as a copy must not.
  static absl::StatusOr<std::unique_ptr<PinnedPool>> Create(CudaDevice& device, int64_t pages,
                                                            int64_t page_bytes);
  PinnedPool(const PinnedPool&) = delete;
  PinnedPool& operator=(const PinnedPool&) = delete;
  ~PinnedPool();

  // The same address for the host and for kernels.
  std::byte* data() const { return data_; }

 private:
  PinnedPool(CudaDevice& device, std::byte* data, int64_t bytes)
      : device_(device), data_(data), bytes_(bytes) {}

  absl::Status Register(int64_t piece_bytes);

  CudaDevice& device_;
  std::byte* const data_;
  const int64_t bytes_;
  std::vector<std::byte*> registered_;
};

}  // namespace longleaf::cuda_kv
