// The host tier's memory.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"

namespace longleaf::cuda_kv {

// Pinned, mapped pages, near the GPU where the system says which memory that is. Pinning takes 0.7
// s a GB, so only the first piece is ready at once, and a thread pins the others in ascending
// order. Destroy it only when no queued work uses it.
class PinnedPool {
 public:
  static constexpr int64_t kPieceBytes = 256 << 20;

  static absl::StatusOr<std::unique_ptr<PinnedPool>> Create(CudaDevice& device, int64_t pages,
                                                            int64_t page_bytes,
                                                            int64_t piece_bytes = kPieceBytes);
  PinnedPool(const PinnedPool&) = delete;
  PinnedPool& operator=(const PinnedPool&) = delete;
  ~PinnedPool();

  // The same address for the host and for kernels.
  std::byte* data() const { return data_; }
  // A copy must stay within one piece, as each page does.
  bool StartsPiece(int page) const { return page * page_bytes_ % piece_bytes_ == 0; }

  // Comes before a page's first use. Waits until it is pinned, or says why it never will be.
  absl::Status Await(int page);
  // Whether any page was awaited.
  bool used() const { return used_; }

 private:
  PinnedPool(CudaDevice& device, std::byte* data, int64_t bytes, int64_t page_bytes,
             int64_t piece_bytes)
      : device_(device),
        data_(data),
        bytes_(bytes),
        page_bytes_(page_bytes),
        piece_bytes_(piece_bytes) {}

  absl::Status PinPiece(int64_t first);
  void PinTheRest(const std::stop_token& stop);

  CudaDevice& device_;
  std::byte* const data_;
  const int64_t bytes_;
  const int64_t page_bytes_;
  const int64_t piece_bytes_;
  bool used_ = false;

  std::mutex mutex_;
  std::condition_variable progress_;
  int64_t pinned_bytes_ = 0;
  absl::Status failure_;
  std::jthread pinner_;
};

}  // namespace longleaf::cuda_kv
