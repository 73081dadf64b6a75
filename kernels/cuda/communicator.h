// A non-blocking NCCL communicator.
#pragma once

#include <nccl.h>

#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "kernels/collective.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/lockstep.h"
#include "kernels/cuda/roll_call.h"

namespace longleaf {

// Keeps its first failure, after which its ops do nothing. Fail, failure and Release are safe from
// any thread; the rest is for the thread that uses the device.
class Communicator {
 public:
  Communicator(CudaDevice& device, absl::Duration timeout) : device_(device), timeout_(timeout) {}
  ~Communicator() { Release(); }

  // Waits for the other ranks, and then calls `warm_up`. If any rank is not `ready`, has no NCCL,
  // fails or vanishes, all fail.
  absl::Status Join(const GroupOptions& options, const absl::Status& ready,
                    absl::FunctionRef<absl::Status()> warm_up);

  // In place. Each returns once its work is on the device's stream.
  void Broadcast(void* data, size_t bytes);
  void AllGather(std::byte* shares, size_t share_bytes);
  // Each other rank sends its share to rank 0.
  void Gather(std::span<const std::span<std::byte>> shares);
  // `values` has no gaps between its rows.
  void AllReduce(Tensor values);
  // For a graph that captured those: calls `launch` in step with this process's other ranks.
  void InLockstep(absl::FunctionRef<void()> launch);

  // Looks for errors on the network, and fails a wait that has lasted too long.
  void Poll(absl::Duration waited);
  void Fail(const absl::Status& reason);
  absl::Status failure() const;
  // Ends the kernels that wait for other ranks. Every graph that captured an op must be gone first,
  // or this hangs. NCCL may block in it even so, which holds up no other method.
  void Release();

 private:
  void Queue(const char* what, absl::FunctionRef<ncclResult_t()> call);
  void Call(const char* what, absl::FunctionRef<ncclResult_t()> call);
  ncclResult_t AsyncState();
  // Whether this check has found nothing wrong.
  bool Check(ncclResult_t result, const char* what, absl::Duration waited);

  CudaDevice& device_;
  absl::Duration timeout_;
  int rank_ = 0;
  std::optional<Lockstep> lockstep_;
  std::optional<RollCall> roll_call_;  // While the group forms.
  // NCCL allows no call beside an abort. This is held for single calls, none of which waits,
  // and to take the handle away.
  absl::Mutex handle_mutex_;
  ncclComm_t handle_ = nullptr;
  mutable absl::Mutex failure_mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(failure_mutex_);
};

}  // namespace longleaf
