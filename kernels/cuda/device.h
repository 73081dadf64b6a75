// One GPU: its stream, its memory and its first failure.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/backend.h"

namespace longleaf {

// Owners of the runtime's handles. Destroying one fails only after a failure already reported.
template <auto kDestroy>
struct HandleDeleter {
  void operator()(auto* handle) const { static_cast<void>(kDestroy(handle)); }
};
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, HandleDeleter<kDestroy>>;
using CudaStream = Owned<cudaStream_t, cudaStreamDestroy>;
using CudaEvent = Owned<cudaEvent_t, cudaEventDestroy>;

// For set-up, where a failure spoils nothing else. `what` reads like "creating a stream".
absl::Status CudaStatus(cudaError_t error, std::string_view what);

// One thread calls at a time, though not always the same one. The device outlives what it makes.
class CudaDevice {
 public:
  // Fails with the numbers and the cure if there is no driver, no such GPU, or too old a one.
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Open(int ordinal);
  ~CudaDevice();

  int ordinal() const { return ordinal_; }
  const std::string& name() const { return name_; }
  int capability() const { return capability_; }  // 10 * major + minor.
  int multiprocessors() const { return multiprocessors_; }
  int smem_limit() const { return smem_limit_; }  // Bytes for a block, after AllowSmem.

  // Points the calling thread at this GPU. stream() and every call below do so themselves.
  void MakeCurrent();
  // Where all ops queue.
  cudaStream_t stream();

  // Keep the first failure, for Wait to report. They return whether this call succeeded.
  bool Check(cudaError_t error, std::string_view what);
  bool Check(const absl::Status& status);
  const absl::Status& status() const { return status_; }
  // For a failure whose cause is gone. One that has spoilt the GPU's context will come back.
  void ForgetFailure() { status_ = absl::OkStatus(); }

  // Set-up, never inside a step. `what` reads like "the KV pool". Freeing waits for the device.

  absl::StatusOr<int64_t> FreeBytes();
  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view what);
  // Unsigned counters, at zero.
  absl::StatusOr<Buffer> AllocateCounters(int64_t count);
  // Host memory that kernels reach under the same address.
  absl::StatusOr<Buffer> AllocatePinned(int64_t bytes, std::string_view what);
  absl::StatusOr<CudaStream> CreateStream();
  absl::StatusOr<CudaEvent> CreateEvent();
  // Lets a kernel be launched with this much shared memory, and loads its code.
  template <class... Params>
  absl::Status AllowSmem(void (*kernel)(Params...), size_t bytes) {
    return AllowSmem(reinterpret_cast<const void*>(kernel), bytes);
  }

  // Copies queue on stream(), through pinned staging, and cannot be captured. They wait for the
  // queue only when more than kStagingBytes have been copied since the last Wait.
  static constexpr size_t kStagingBytes = 32 << 20;
  // Has read `from` when it returns.
  void Upload(void* to, const void* from, size_t bytes);
  // `to` is filled when Wait succeeds, and is not touched after Wait returns.
  void Download(void* to, const void* from, size_t bytes);

  // Polls until stream() is idle or the watch fails, and returns the first failure.
  absl::Status Wait();

  // A queue with collectives in it stalls for ever once a rank is lost, so their owner watches it.
  class Watch {
   public:
    // May queue downloads.
    virtual void BeforeWait() = 0;
    // When it fails, it has unblocked the queue.
    virtual absl::Status KeepWaiting(absl::Duration waited) = 0;

   protected:
    ~Watch() = default;
  };
  Watch* watch() const { return watch_; }
  void set_watch(Watch* watch) { watch_ = watch; }

 private:
  struct PendingDownload {
    std::byte* to;
    const std::byte* staged;
    size_t bytes;
  };

  CudaDevice(int ordinal, const cudaDeviceProp& properties);
  absl::Status AllowSmem(const void* kernel, size_t bytes);
  // Room for at most kStagingBytes, or null after a failure.
  std::byte* Stage(size_t bytes);
  absl::Status Poll();
  absl::Status Drain();

  const int ordinal_;
  const std::string name_;
  const int capability_;
  const int multiprocessors_;
  const int smem_limit_;
  absl::Status status_;
  Watch* watch_ = nullptr;
  CudaStream stream_;
  Buffer staging_;
  size_t staged_bytes_ = 0;
  std::vector<PendingDownload> downloads_;
};

}  // namespace longleaf
