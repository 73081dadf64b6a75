#include "kernels/cuda/communicator.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "kernels/cuda/shared_library.h"

namespace longleaf {
namespace {

// Nothing can abort a group that is still forming, and all its ranks have just met.
constexpr absl::Duration kJoinTimeout = absl::Minutes(2);
// The first byte of what ranks exchange. Rank 0's id or a rank's error follows.
constexpr char kReady = '+';
constexpr char kFailed = '-';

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
  const absl::StatusOr<std::string> offer = MakeOffer(options.rank, ready);
  ASSIGN_OR_RETURN(const std::vector<std::string> offers,
                   options.exchange(offer.ok() ? kReady + *offer
                                               : kFailed + std::string(offer.status().message())));
  RETURN_IF_ERROR(offer.status());
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    if (offers[rank].starts_with(kFailed)) {
      return absl::FailedPreconditionError(
          Cat("rank ", rank, " cannot join: ", offers[rank].substr(1)));
    }
  }
  ncclUniqueId id;
  if (offers.empty() || offers[0].size() != 1 + sizeof id.internal || offers[0][0] != kReady) {
    return absl::FailedPreconditionError(
        "rank 0 sent no NCCL id; give all ranks the same --device");
  }
  std::memcpy(id.internal, &offers[0][1], sizeof id.internal);
  return id;
}

}  // namespace

absl::Status Communicator::Join(const GroupOptions& options, const absl::Status& ready) {
  rank_ = options.rank;
  device_.MakeCurrent();
  ASSIGN_OR_RETURN(const ncclUniqueId id, AgreeOnId(options, ready));
  lockstep_.emplace(std::string(id.internal, sizeof id.internal) + options.address);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const absl::Duration timeout = std::exchange(timeout_, std::min(timeout_, kJoinTimeout));
  Call("forming the group",
       [&] { return Nccl().ncclCommInitRankConfig(&handle_, options.size, id, rank_, &config); });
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

void Communicator::AllReduce(float* values, size_t count) {
  Queue("in an all-reduce", [&] {
    return Nccl().ncclAllReduce(values, values, count, ncclFloat32, ncclSum, handle_,
                                device_.stream());
  });
}

void Communicator::InLockstep(absl::FunctionRef<void()> launch) {
  const auto meet = [this] {
    if (!lockstep_ || !failure().ok()) return;
    lockstep_->Meet([this](absl::Duration waited) {
      Check(ncclSuccess, "in a step", waited);
      return failure().ok();
    });
  };
  meet();
  if (failure().ok()) launch();
  meet();
}

void Communicator::Queue(const char* what, absl::FunctionRef<ncclResult_t()> call) {
  InLockstep([&] { Call(what, call); });
}

// A call in progress has queued nothing yet, so what follows it on the stream must wait here.
void Communicator::Call(const char* what, absl::FunctionRef<ncclResult_t()> call) {
  ncclResult_t result = ncclSuccess;
  {
    const absl::MutexLock lock(&handle_mutex_);
    if (!failure().ok()) return;
    result = call();
  }
  const absl::Time start = absl::Now();
  while (true) {
    Check(result, what, absl::Now() - start);
    if (result != ncclInProgress || !failure().ok()) return;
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

void Communicator::Check(ncclResult_t result, const char* what, absl::Duration waited) {
  if (result != ncclSuccess && result != ncclInProgress) {
    Fail(NcclStatus(result, what));
  } else if (waited > timeout_) {
    Fail(absl::DeadlineExceededError(Cat("rank ", rank_, " waited ", absl::FormatDuration(timeout_),
                                         " for the other ranks ", what,
                                         "; see their logs, or set NCCL_DEBUG=INFO")));
  }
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
  const absl::MutexLock lock(&handle_mutex_);
  if (handle_ == nullptr) return;
  Fail(NcclStatus(Nccl().ncclCommAbort(std::exchange(handle_, nullptr)), "aborting the group"));
}

}  // namespace longleaf
