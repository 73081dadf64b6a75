#include "kernels/cuda/communicator.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "kernels/cuda/nccl_defaults.h"
#include "kernels/cuda/shared_library.h"

namespace longleaf {
namespace {

// For ranks that answer the roll call but cannot reach each other. All have just met.
constexpr absl::Duration kJoinTimeout = absl::Minutes(2);

struct NcclApi {
  SharedLibrary library{Cat("libnccl.so.", NCCL_MAJOR),
                        "several GPUs need NCCL: install it or add its folder to LD_LIBRARY_PATH"};
  LONGLEAF_IMPORT(ncclAllGather);
  LONGLEAF_IMPORT(ncclAllReduce);
  LONGLEAF_IMPORT(ncclBroadcast);
  LONGLEAF_IMPORT(ncclCommAbort);
  LONGLEAF_IMPORT(ncclCommGetAsyncError);
  LONGLEAF_IMPORT(ncclCommInitRankConfig);
  LONGLEAF_IMPORT(ncclGetErrorString);
  LONGLEAF_IMPORT(ncclGetLastError);
  LONGLEAF_IMPORT(ncclGetUniqueId);
  LONGLEAF_IMPORT(ncclGroupEnd);
  LONGLEAF_IMPORT(ncclGroupStart);
  LONGLEAF_IMPORT(ncclRecv);
  LONGLEAF_IMPORT(ncclSend);
};

const NcclApi& Nccl() {
  static const auto& api = *new NcclApi;
  return api;
}

absl::Status NcclStatus(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess) return absl::OkStatus();
  return absl::UnavailableError(Cat("NCCL failed ", what, ": ", Nccl().ncclGetErrorString(result),
                                    " (", Nccl().ncclGetLastError(nullptr), ")"));
}

absl::StatusOr<std::string> MakeOffer(int rank, const absl::Status& ready) {
  RETURN_IF_ERROR(ready);
  RETURN_IF_ERROR(Nccl().library.status());
  if (rank != 0) return "";
  ncclUniqueId id;
  RETURN_IF_ERROR(NcclStatus(Nccl().ncclGetUniqueId(&id), "making the group's id"));
  return std::string(id.internal, sizeof id.internal);
}

absl::StatusOr<ncclUniqueId> AgreeOnId(const GroupOptions& options, const absl::Status& ready) {
  ASSIGN_OR_RETURN(const std::vector<std::string> offers,
                   ExchangeOrFail(options.exchange, MakeOffer(options.rank, ready)));
  ncclUniqueId id;
  if (offers.empty() || offers[0].size() != sizeof id.internal) {
    return absl::FailedPreconditionError(
        "rank 0 sent no NCCL id; give all ranks the same --device");
  }
  std::memcpy(id.internal, offers[0].data(), sizeof id.internal);
  return id;
}

}  // namespace

absl::Status Communicator::Join(const GroupOptions& options, const absl::Status& ready,
                                absl::FunctionRef<absl::Status()> warm_up) {
  static std::once_flag defaults;
  std::call_once(defaults, SetNcclDefaults, options.address);
  rank_ = options.rank;
  device_.MakeCurrent();
  ASSIGN_OR_RETURN(const ncclUniqueId id, AgreeOnId(options, ready));
  lockstep_.emplace(std::string(id.internal, sizeof id.internal) + options.address);
  roll_call_.emplace(options.exchange);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const absl::Duration timeout = std::exchange(timeout_, std::min(timeout_, kJoinTimeout));
  Call("forming the group",
       [&] { return Nccl().ncclCommInitRankConfig(&handle_, options.size, id, rank_, &config); });
  if (failure().ok()) Fail(warm_up());
  Fail(roll_call_->Finish(failure()));
  roll_call_.reset();
  timeout_ = timeout;
  return failure();
}

void Communicator::Broadcast(void* data, size_t bytes) {
  Queue("in a broadcast", [&] {
    return Nccl().ncclBroadcast(data, data, bytes, ncclUint8, 0, handle_, device_.stream());
  });
}

void Communicator::AllGather(std::byte* shares, size_t share_bytes) {
  Queue("in an all-gather", [&] {
    return Nccl().ncclAllGather(shares + rank_ * share_bytes, shares, share_bytes, ncclUint8,
                                handle_, device_.stream());
  });
}

// Unlike ncclGather, sends and receives take uneven shares, and every version of NCCL has them.
void Communicator::Gather(std::span<const std::span<std::byte>> shares) {
  Queue("in a gather", [&] {
    ncclResult_t result = Nccl().ncclGroupStart();
    for (int peer = 1; peer < std::ssize(shares) && result == ncclSuccess; ++peer) {
      const std::span<std::byte> share = shares[peer];
      if (share.empty()) continue;
      cudaStream_t stream = device_.stream();
      if (rank_ == 0) {
        result = Nccl().ncclRecv(share.data(), share.size(), ncclUint8, peer, handle_, stream);
      } else if (rank_ == peer) {
        result = Nccl().ncclSend(share.data(), share.size(), ncclUint8, 0, handle_, stream);
      }
    }
    const ncclResult_t ended = Nccl().ncclGroupEnd();
    return result == ncclSuccess ? ended : result;
  });
}

void Communicator::AllReduce(Tensor values) {
  const size_t count = static_cast<size_t>(values.rows) * values.columns;
  const ncclDataType_t type = values.type == DType::kF32 ? ncclFloat32 : ncclBfloat16;
  Queue("in an all-reduce", [&] {
    return Nccl().ncclAllReduce(values.data, values.data, count, type, ncclSum, handle_,
                                device_.stream());
  });
}

void Communicator::InLockstep(absl::FunctionRef<void()> launch) {
  const auto meet = [this] {
    if (!lockstep_ || !failure().ok()) return;
    lockstep_->Meet([this](absl::Duration waited) {
      return Check(ncclSuccess, "in a step", waited) && failure().ok();
    });
  };
  meet();
  if (failure().ok()) launch();
  meet();
}

void Communicator::Queue(const char* what, absl::FunctionRef<ncclResult_t()> call) {
  InLockstep([&] { Call(what, call); });
}

// A call in progress has queued nothing yet, so what follows it on the stream must wait here. So
// must the end of a capture, even after another thread's Fail: NCCL's own thread is still adding to
// the graph. That thread's Release comes after the capture, and ends any other wait.
void Communicator::Call(const char* what, absl::FunctionRef<ncclResult_t()> call) {
  ncclResult_t result = ncclSuccess;
  {
    const absl::MutexLock lock(&handle_mutex_);
    if (!failure().ok()) return;
    result = call();
  }
  const absl::Time start = absl::Now();
  while (Check(result, what, absl::Now() - start) && result == ncclInProgress) {
    std::this_thread::yield();
    result = AsyncState();
  }
}

ncclResult_t Communicator::AsyncState() {
  const absl::MutexLock lock(&handle_mutex_);
  ncclResult_t state = ncclSuccess;
  if (handle_ == nullptr) return state;
  const ncclResult_t result = Nccl().ncclCommGetAsyncError(handle_, &state);
  return result == ncclSuccess ? state : result;
}

bool Communicator::Check(ncclResult_t result, const char* what, absl::Duration waited) {
  absl::Status status;
  if (result != ncclSuccess && result != ncclInProgress) {
    status = NcclStatus(result, what);
  } else if (waited > timeout_) {
    status = absl::DeadlineExceededError(
        Cat("rank ", rank_, " waited ", absl::FormatDuration(timeout_), " for the other ranks ",
            what, "; see their logs, or set NCCL_DEBUG=INFO"));
  } else if (roll_call_ && failure().ok()) {
    status = roll_call_->Poll();
  }
  if (!status.ok()) Fail(status);
  return status.ok();
}

void Communicator::Poll(absl::Duration waited) { Check(AsyncState(), "in a step", waited); }

void Communicator::Fail(const absl::Status& reason) {
  const absl::MutexLock lock(&failure_mutex_);
  failure_.Update(reason);
}

absl::Status Communicator::failure() const {
  const absl::MutexLock lock(&failure_mutex_);
  return failure_;
}

// Never ncclCommDestroy, which waits for ranks that may be gone.
void Communicator::Release() {
  ncclComm_t handle = nullptr;
  {
    const absl::MutexLock lock(&handle_mutex_);
    std::swap(handle, handle_);
  }
  if (handle != nullptr) Fail(NcclStatus(Nccl().ncclCommAbort(handle), "aborting the group"));
}

}  // namespace longleaf
