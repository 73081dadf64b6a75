#include "kernels/cuda/cuda_collective.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/check.h"
#include "base/status.h"
#include "kernels/cuda/collective_kernels.h"
#include "kernels/cuda/communicator.h"

namespace longleaf {
namespace {

// Larger tensors travel in pieces of whole rows. This is fixed so that all ranks cut them alike.
constexpr int64_t kScratchBytes = 64 << 20;

// Odd, so that it takes a layer's two or four collectives in turn.
constexpr int kTimedEvery = 7;

// An abort frees the queue at its start. NCCL may then block, which its callers must not.
constexpr absl::Duration kAbortPatience = absl::Milliseconds(250);

// Whether the tensor is already what NCCL gathers: equal shares, one after the other.
bool LiesInSlots(Tensor whole, std::span<const Range> owned) {
  const int share = owned[0].size();
  for (int rank = 0; rank < std::ssize(owned); ++rank) {
    if (owned[rank] != Range{rank * share, (rank + 1) * share}) return false;
  }
  return whole.rows == 1 && share > 0;
}

class CudaCollective final : public Collective, private CudaDevice::Watch {
 public:
  CudaCollective(CudaDevice& device, GraphCache& graphs, const GroupOptions& options)
      : device_(device),
        graphs_(graphs),
        rank_(options.rank),
        size_(options.size),
        shares_(options.size),
        communicator_(device, options.timeout) {}

  ~CudaCollective() override {
    const bool failed = !status().ok();
    if (releaser_.joinable()) releaser_.join();
    device_.MakeCurrent();
    Release();
    if (device_.watch() == this) device_.set_watch(nullptr);
    if (size_ > 1 && failed) device_.ForgetFailure();
  }

  absl::Status Join(const GroupOptions& options) {
    return communicator_.Join(options, Allocate(), [this] { return WarmUp(); });
  }

  void Broadcast(void* data, size_t bytes) override {
    if (bytes == 0 || !Begin()) return;
    QueueStart(device_, stopwatch());
    communicator_.Broadcast(data, bytes);
    QueueEndOfBroadcast(device_, data, bytes, aborted(), stopwatch());
  }

  void AllGather(Tensor whole, std::span<const Range> owned) override {
    if (!Begin()) return;
    LONGLEAF_CHECK(std::ssize(owned) == size_);
    if (LiesInSlots(whole, owned)) {
      const size_t bytes = static_cast<size_t>(owned[0].size()) * SizeOf(whole.type);
      return TimeSome([&] { communicator_.AllGather(whole.data, bytes); });
    }
    ThroughSlots(whole, owned, [&](const GatherSlots& gather) {
      QueuePack(device_, gather, stopwatch());
      communicator_.AllGather(gather.slots, static_cast<size_t>(gather.whole.rows) * gather.pitch);
      QueueUnpack(device_, gather, stopwatch());
    });
  }

  void Gather(Tensor whole, std::span<const Range> owned) override {
    if (!Begin()) return;
    LONGLEAF_CHECK(std::ssize(owned) == size_);
    if (whole.rows == 1) {
      std::ranges::transform(owned, shares_.begin(), [&](Range columns) {
        return std::span(whole.Columns(columns).data, columns.size() * SizeOf(whole.type));
      });
      return TimeSome([&] { communicator_.Gather(shares_); });
    }
    ThroughSlots(whole, owned, [&](const GatherSlots& gather) {
      rank_ == 0 ? QueueStart(device_, stopwatch()) : QueuePack(device_, gather, stopwatch());
      GatherScratch(static_cast<size_t>(gather.whole.rows) * gather.pitch);
      rank_ == 0 ? QueueUnpack(device_, gather, stopwatch()) : QueueStop(device_, stopwatch(), 1);
    });
  }

  void AllReduce(Tensor values) override {
    if (Begin()) TimeSome([&] { Sum(values); });
  }

  void AllReduceInBf16(Tensor values) override {
    if (!Begin()) return;
    ForEachPiece(values, int64_t{values.columns} * SizeOf(DType::kBF16), [&](Tensor piece) {
      const Tensor narrow = Scratch(DType::kBF16, piece.rows, piece.columns);
      QueueNarrow(device_, piece, narrow, stopwatch());
      communicator_.AllReduce(narrow);
      QueueWiden(device_, narrow, piece, stopwatch());
    });
  }

  absl::Status status() override { return communicator_.failure(); }
  double seconds() const override { return static_cast<double>(reading_.nanoseconds) * 1e-9; }

  // The device's thread may be stuck in a launch behind a lost rank, so this frees the queue.
  void Abort(const absl::Status& reason) override {
    communicator_.Fail(reason);
    if (size_ > 1) ReleaseInBackground();
  }

 private:
  void BeforeMark() override {
    bare_ops_ = 0;
    if (status().ok()) device_.Download(&reading_, stopwatch(), sizeof reading_);
  }

  absl::Status KeepWaiting(absl::Duration waited) override {
    communicator_.Poll(waited);
    absl::Status failure = status();
    if (!failure.ok()) ReleaseInBackground();
    return failure;
  }

  absl::Status Allocate() {
    ASSIGN_OR_RETURN(scratch_, device_.Allocate(kScratchBytes, "the collectives' buffer"));
    ASSIGN_OR_RETURN(stopwatch_, device_.Allocate(sizeof(GpuStopwatch), "the collectives' clock"));
    ASSIGN_OR_RETURN(aborted_, device_.AllocatePinned(sizeof(int), "the collectives' state"));
    *aborted() = 0;
    device_.Upload(stopwatch(), &reading_, sizeof reading_);
    return device_.status();
  }

  // NCCL connects and allocates on an op's first use, which should precede the sizing of the KV
  // pool. Whatever NCCL_RUNTIME_CONNECT says, that is so for sends and receives.
  absl::Status WarmUp() {
    device_.set_watch(this);
    constexpr int kCount = 256;
    device_.Check(
        cudaMemsetAsync(scratch_.get(), 0, sizeof(float) * size_ * kCount, device_.stream()),
        "clearing a buffer");
    communicator_.Broadcast(scratch_.get(), kCount);
    communicator_.AllGather(scratch_.get(), kCount);
    GatherScratch(kCount);
    communicator_.AllReduce(Scratch(DType::kF32, 1, kCount));
    communicator_.AllReduce(Scratch(DType::kBF16, 1, kCount));
    return device_.Wait();
  }

  void ReleaseInBackground() {
    std::call_once(releasing_, [this] {
      patient_until_ = absl::Now() + kAbortPatience;
      releaser_ = std::thread([this] {
        communicator_.Fail(CudaStatus(cudaSetDevice(device_.ordinal()), "selecting the GPU"));
        Release();
        released_.Notify();
      });
    });
    released_.WaitForNotificationWithDeadline(patient_until_);
  }

  void Release() {
    if (aborted_) std::atomic_ref<int>{*aborted()}.store(1);
    graphs_.Clear();
    communicator_.Release();
  }

  // Whether an op has anything to do.
  bool Begin() {
    if (size_ == 1) return false;
    graphs_.NoteCollective(communicator_);
    return status().ok();
  }

  // For ops with no kernels of ours around them, where the stopwatch costs two launches. A timed op
  // stands for those that are nearest to it.
  void TimeSome(absl::FunctionRef<void()> op) {
    const int index = bare_ops_++;
    if (index % kTimedEvery != 0) return op();
    QueueStart(device_, stopwatch());
    op();
    QueueStop(device_, stopwatch(), index == 0 ? kTimedEvery / 2 + 1 : kTimedEvery);
  }

  void Sum(Tensor values) {
    ForEachPiece(values, int64_t{values.columns} * SizeOf(values.type), [&](Tensor piece) {
      if (piece.stride == piece.columns || piece.rows == 1) return communicator_.AllReduce(piece);
      const Tensor packed = Scratch(piece.type, piece.rows, piece.columns);
      Copy(piece, packed);
      communicator_.AllReduce(packed);
      Copy(packed, piece);
    });
  }

  // Of equal shares, one after the other.
  void GatherScratch(size_t share_bytes) {
    for (int rank = 0; rank < size_; ++rank) {
      shares_[rank] = {scratch_.get() + rank * share_bytes, share_bytes};
    }
    communicator_.Gather(shares_);
  }

  void ThroughSlots(Tensor whole, std::span<const Range> owned,
                    absl::FunctionRef<void(const GatherSlots&)> send) {
    GatherSlots gather{.slots = scratch_.get(), .rank = rank_, .ranks = size_};
    std::copy(owned.begin(), owned.end(), gather.owned);
    for (const Range range : owned) {
      gather.pitch = std::max(gather.pitch, RoundUp(range.size() * SizeOf(whole.type), 16));
    }
    ForEachPiece(whole, int64_t{gather.pitch} * size_, [&](Tensor piece) {
      gather.whole = piece;
      send(gather);
    });
  }

  void ForEachPiece(Tensor whole, int64_t row_bytes, absl::FunctionRef<void(Tensor)> send) {
    if (row_bytes == 0) return;
    if (row_bytes > kScratchBytes) {
      return communicator_.Fail(InvalidArgument("a row of ", whole.columns, " columns over ", size_,
                                                " ranks passes the limit of ", kScratchBytes,
                                                " bytes; lower --tp"));
    }
    const auto rows = static_cast<int>(kScratchBytes / row_bytes);
    for (int first = 0; first < whole.rows; first += rows) {
      send(whole.Rows({first, std::min(whole.rows, first + rows)}));
    }
  }

  void Copy(Tensor from, Tensor to) {
    const size_t size = SizeOf(from.type);
    device_.Check(cudaMemcpy2DAsync(to.data, to.stride * size, from.data, from.stride * size,
                                    from.columns * size, from.rows, cudaMemcpyDeviceToDevice,
                                    device_.stream()),
                  "packing rows");
  }

  Tensor Scratch(DType type, int rows, int columns) {
    return {scratch_.get(), type, rows, columns, columns};
  }
  GpuStopwatch* stopwatch() { return reinterpret_cast<GpuStopwatch*>(stopwatch_.get()); }
  int* aborted() { return reinterpret_cast<int*>(aborted_.get()); }

  CudaDevice& device_;
  GraphCache& graphs_;
  const int rank_;
  const int size_;
  std::vector<std::span<std::byte>> shares_;  // By rank, of the gather being queued.
  Buffer scratch_;
  Buffer stopwatch_;
  Buffer aborted_;
  GpuStopwatch reading_;
  int bare_ops_ = 0;  // Calls of TimeSome in this step.
  Communicator communicator_;

  std::once_flag releasing_;
  std::thread releaser_;
  absl::Time patient_until_;
  absl::Notification released_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collective>> ConnectCudaRanks(CudaDevice& device, GraphCache& graphs,
                                                             const GroupOptions& options) {
  if (options.size > kMaxCudaRanks) {
    return InvalidArgument("a group has at most ", kMaxCudaRanks, " GPUs, not ", options.size,
                           "; lower --tp");
  }
  auto collective = std::make_unique<CudaCollective>(device, graphs, options);
  if (options.size > 1) RETURN_IF_ERROR(collective->Join(options));
  return collective;
}

}  // namespace longleaf
