// A non-blocking NCCL communicator.
#pragma once

#include <nccl.h>

#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "kernels/collective.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/lockstep.h"

namespace longleaf {

// Keeps its first failure, after which its ops do nothing. Fail, failure and Release are safe from
// any thread; the rest is for the thread that uses the device.
class Communicator {
 public:
  Communicator(CudaDevice& device, absl::Duration timeout) : device_(device), timeout_(timeout) {}
  ~Communicator() { Release(); }

  // Waits for the other ranks. If any rank is not `ready`, or has no NCCL, all fail with its
  // reason.
  absl::Status Join(const GroupOptions& options, const absl::Status& ready);

  // In place. Each returns once its work is on the device's stream.
  void Broadcast(void* data, size_t bytes);
  void AllGather(std::byte* shares, size_t share_bytes);
  void AllReduce(float* values, size_t count);
  // For a graph that captured those: calls `launch` in step with this process's other ranks.
  void InLockstep(absl::FunctionRef<void()> launch);

  // Looks for errors on the network, and fails a wait that has lasted too long.
  void Poll(absl::Duration waited);
  void Fail(const absl::Status& reason);
  absl::Status failure() const;
  // Ends the kernels that wait for other ranks. Every graph that captured an op must be gone first,
  // or this hangs.
  void Release();

 private:
  void Queue(const char* what, absl::FunctionRef<ncclResult_t()> call);
  void Call(const char* what, absl::FunctionRef<ncclResult_t()> call);
  ncclResult_t AsyncState();
  void Check(ncclResult_t result, const char* what, absl::Duration waited);

  CudaDevice& device_;
  absl::Duration timeout_;
  int rank_ = 0;
  std::optional<Lockstep> lockstep_;
  // NCCL allows no call beside an abort. This is held for single calls, none of which waits.
  absl::Mutex handle_mutex_;
  ncclComm_t handle_ = nullptr;
  mutable absl::Mutex failure_mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(failure_mutex_);
};

}  // namespace longleaf
