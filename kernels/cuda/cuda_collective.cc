#include "kernels/cuda/cuda_collective.h"

#include <algorithm>
#include <atomic>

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
        communicator_(device, options.timeout) {}

  ~CudaCollective() override {
    const bool failed = !status().ok();
    device_.MakeCurrent();
    Release();
    if (device_.watch() == this) device_.set_watch(nullptr);
    if (size_ > 1 && failed) device_.ForgetFailure();
  }

  absl::Status Join(const GroupOptions& options) {
    RETURN_IF_ERROR(communicator_.Join(options, Allocate()));
    device_.set_watch(this);
    // NCCL connects and allocates on first use, which should precede the sizing of the KV pool.
    constexpr size_t kCount = 256;
    device_.Check(
        cudaMemsetAsync(scratch_.get(), 0, size_ * kCount * sizeof(float), device_.stream()),
        "clearing a buffer");
    communicator_.Broadcast(scratch_.get(), kCount);
    communicator_.AllGather(scratch_.get(), kCount);
    communicator_.AllReduce(reinterpret_cast<float*>(scratch_.get()), kCount);
    return device_.Wait();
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
    GatherSlots gather{.slots = scratch_.get(), .rank = rank_, .ranks = size_};
    std::copy(owned.begin(), owned.end(), gather.owned);
    for (const Range range : owned) {
      gather.pitch = std::max(gather.pitch, RoundUp(range.size() * SizeOf(whole.type), 16));
    }
    ForEachPiece(whole, int64_t{gather.pitch} * size_, [&](Tensor piece) {
      gather.whole = piece;
      QueuePack(device_, gather, stopwatch());
      communicator_.AllGather(gather.slots, static_cast<size_t>(piece.rows) * gather.pitch);
      QueueUnpack(device_, gather, stopwatch());
    });
  }

  void Gather(Tensor whole, std::span<const Range> owned) override { AllGather(whole, owned); }
  void AllReduceInBf16(Tensor values) override { AllReduce(values); }

  void AllReduce(Tensor values) override {
    if (Begin()) TimeSome([&] { Sum(values); });
  }

  absl::Status status() override { return communicator_.failure(); }
  double seconds() const override { return static_cast<double>(reading_.nanoseconds) * 1e-9; }

  // The device's thread may be stuck in a launch behind a lost rank, so this one frees the queue.
  void Abort(const absl::Status& reason) override {
    communicator_.Fail(reason);
    if (size_ == 1) return;
    communicator_.Fail(CudaStatus(cudaSetDevice(device_.ordinal()), "selecting the GPU"));
    Release();
  }

 private:
  void BeforeMark() override {
    bare_ops_ = 0;
    if (status().ok()) device_.Download(&reading_, stopwatch(), sizeof reading_);
  }

  absl::Status KeepWaiting(absl::Duration waited) override {
    communicator_.Poll(waited);
    absl::Status failure = status();
    if (!failure.ok()) Release();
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
      const size_t count = static_cast<size_t>(piece.rows) * piece.columns;
      if (piece.stride == piece.columns || piece.rows == 1) {
        return communicator_.AllReduce(piece.Row<float>(0), count);
      }
      const Tensor packed{scratch_.get(), piece.type, piece.rows, piece.columns, piece.columns};
      Copy(piece, packed);
      communicator_.AllReduce(packed.Row<float>(0), count);
      Copy(packed, piece);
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

  GpuStopwatch* stopwatch() { return reinterpret_cast<GpuStopwatch*>(stopwatch_.get()); }
  int* aborted() { return reinterpret_cast<int*>(aborted_.get()); }

  CudaDevice& device_;
  GraphCache& graphs_;
  const int rank_;
  const int size_;
  Buffer scratch_;
  Buffer stopwatch_;
  Buffer aborted_;
  GpuStopwatch reading_;
  int bare_ops_ = 0;  // Calls of TimeSome in this step.
  Communicator communicator_;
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
