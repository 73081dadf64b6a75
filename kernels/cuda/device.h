// One GPU: its stream, its memory and its first failure.
#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <memory>
#include <optional>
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
  // Whether the card can run the sm_90a kernels, and whether ops queued from now on use them.
  bool is_hopper() const { return capability_ == 90; }
  bool hopper() const { return hopper_; }
  void set_hopper(bool hopper) { hopper_ = hopper; }

  // Points the calling thread at this GPU. stream() and every call below do so themselves.
  void MakeCurrent();
  // Where all ops queue.
  cudaStream_t stream();

  // Keep the first failure, for Await to report. They return whether this call succeeded.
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

  // Copies queue on stream(), through a ring of pinned staging, and cannot be captured. They wait
  // for the queue only when the copies not yet awaited fill the ring.
  static constexpr size_t kStagingBytes = 32 << 20;
  // Has read `from` when it returns.
  void Upload(void* to, const void* from, size_t bytes);
  // `to` is filled when a later ticket is awaited with success, and not touched after any failure.
  void Download(void* to, const void* from, size_t bytes);

  Ticket Mark();
  // Polls until the ticket's work is done or the watch fails, and returns the first failure.
  absl::Status Await(Ticket ticket);
  absl::Status Wait() { return Await(Mark()); }

  // A queue with collectives in it stalls for ever once a rank is lost, so their owner watches it.
  class Watch {
   public:
    // May queue downloads.
    virtual void BeforeMark() = 0;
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
    uint64_t staged_at;
    size_t bytes;
  };
  struct PendingTicket {
    Ticket ticket;
    CudaEvent event;
    uint64_t staged_end;
  };

  CudaDevice(int ordinal, const cudaDeviceProp& properties);
  absl::Status AllowSmem(const void* kernel, size_t bytes);
  // The position of room for at most kStagingBytes, or nothing after a failure.
  std::optional<uint64_t> Stage(size_t bytes);
  std::byte* Staged(uint64_t position) const { return staging_.get() + position % kStagingBytes; }
  // Waits for the event, or without one for the whole queue.
  absl::Status Poll(cudaEvent_t event);
  // Then ends the copies that were staged below `staged_end`.
  absl::Status Retire(cudaEvent_t event, uint64_t staged_end);

  const int ordinal_;
  const std::string name_;
  const int capability_;
  const int multiprocessors_;
  const int smem_limit_;
  bool hopper_ = false;
  absl::Status status_;
  Watch* watch_ = nullptr;
  CudaStream stream_;
  Buffer staging_;
  // The ring's positions in use. They only grow, and wrap in Staged.
  uint64_t staged_begin_ = 0;
  uint64_t staged_end_ = 0;
  std::deque<PendingDownload> downloads_;
  uint64_t marks_ = 0;
  std::deque<PendingTicket> tickets_;
  std::vector<CudaEvent> spare_events_;
};

}  // namespace longleaf
