#include "kernels/cpu/cpu_collective.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "absl/synchronization/mutex.h"
#include "base/check.h"
#include "base/status.h"
#include "kernels/cpu/transport.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

// Rows of bytes. They travel packed, and a round may begin and end anywhere in a row.
struct Strip {
  std::byte* data = nullptr;
  size_t rows = 0;
  size_t width = 0;  // As it travels.
  size_t pitch = 0;
  bool narrowed = false;  // Its float32 numbers travel as bf16.

  static Strip Of(Tensor tensor) {
    const size_t element = SizeOf(tensor.type);
    return {tensor.data, static_cast<size_t>(tensor.rows), tensor.columns * element,
            tensor.stride * element};
  }
  size_t bytes() const { return rows * width; }

  // Calls visit(run, position from `offset`, length) over `count` packed bytes from `offset` on.
  template <class Visit>
  void ForEachRun(size_t offset, size_t count, Visit visit) const {
    if (count == 0) return;
    size_t row = offset / width;
    size_t column = offset % width;
    for (size_t done = 0; done < count; ++row, column = 0) {
      const size_t length = std::min(width - column, count - done);
      visit(data + row * pitch + (narrowed ? 2 * column : column), done, length);
      done += length;
    }
  }
};

class CpuCollective final : public Collective {
 public:
  // A group of one has no transport.
  CpuCollective(std::unique_ptr<Transport> transport, int rank, int size)
      : transport_(std::move(transport)), rank_(rank), strips_(size), counts_(size) {}

  void Broadcast(void* data, size_t bytes) override {
    std::ranges::fill(strips_, Strip{});
    strips_[0] = {static_cast<std::byte*>(data), 1, bytes, bytes};
    ShareStrips(Receivers::kAll, [this](int rank, size_t offset) { CopyIn(rank, offset); });
  }

  void AllGather(Tensor whole, std::span<const Range> owned) override {
    CutIntoStrips(whole, owned);
    ShareStrips(Receivers::kAll, [this](int rank, size_t offset) { CopyIn(rank, offset); });
  }

  void Gather(Tensor whole, std::span<const Range> owned) override {
    CutIntoStrips(whole, owned);
    strips_[0] = {};
    ShareStrips(Receivers::kRoot, [this](int rank, size_t offset) {
      if (rank_ == 0) CopyIn(rank, offset);
    });
  }

  void AllReduce(Tensor values) override { Sum<float>(values); }
  void AllReduceInBf16(Tensor values) override { Sum<BF16>(values); }

  absl::Status status() override {
    const absl::MutexLock lock(&mutex_);
    return status_;
  }

  double seconds() const override { return std::chrono::duration<double>(busy_).count(); }

  void Abort(const absl::Status& reason) override {
    const absl::MutexLock lock(&mutex_);
    status_.Update(reason);
    failed_ = true;
    if (transport_) transport_->Abort();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void CutIntoStrips(Tensor whole, std::span<const Range> owned) {
    LONGLEAF_CHECK(owned.size() == strips_.size());
    std::ranges::transform(owned, strips_.begin(),
                           [&](Range columns) { return Strip::Of(whole.Columns(columns)); });
  }

  // The numbers travel as `Term`.
  template <class Term>
  void Sum(Tensor values) {
    LONGLEAF_CHECK(values.type == DType::kF32);
    Strip strip = Strip::Of(values);
    strip.width = values.columns * sizeof(Term);
    strip.narrowed = sizeof(Term) < sizeof(float);
    std::ranges::fill(strips_, strip);
    ShareStrips(Receivers::kAll, [this](int rank, size_t offset) { AddIn<Term>(rank, offset); });
  }

  // Rank r gives `strips_[r]`, in as many rounds as the longest takes. After each, take(r, offset)
  // is called for every rank in order.
  template <class Take>
  void ShareStrips(Receivers receivers, Take take) {
    if (!transport_) return;
    const Clock::time_point start = Clock::now();
    const size_t longest = std::ranges::max(strips_, {}, &Strip::bytes).bytes();
    const size_t capacity = transport_->outbox().size();
    for (size_t offset = 0; offset < longest; offset += capacity) {
      if (!ShareRound(receivers, offset, capacity)) break;
      for (int rank = 0; rank < std::ssize(strips_); ++rank) take(rank, offset);
    }
    busy_ += Clock::now() - start;
  }

  bool ShareRound(Receivers receivers, size_t offset, size_t capacity) {
    if (failed_) return false;
    std::ranges::transform(strips_, counts_.begin(), [&](const Strip& strip) {
      return std::clamp(strip.bytes(), offset, offset + capacity) - offset;
    });
    std::byte* outbox = transport_->outbox().data();
    strips_[rank_].ForEachRun(offset, counts_[rank_], [&](std::byte* run, size_t at, size_t bytes) {
      if (strips_[rank_].narrowed) {
        Convert(run, DType::kF32, outbox + at, DType::kBF16, bytes / sizeof(BF16));
      } else {
        std::memcpy(outbox + at, run, bytes);
      }
    });
    const absl::Status shared = transport_->Share(counts_, receivers);
    if (!shared.ok()) Abort(shared);
    return shared.ok();
  }

  void CopyIn(int rank, size_t offset) {
    if (rank == rank_) return;
    const std::byte* inbox = transport_->inbox(rank);
    strips_[rank].ForEachRun(offset, counts_[rank], [&](std::byte* run, size_t at, size_t bytes) {
      std::memcpy(run, inbox + at, bytes);
    });
  }

  // Rank 0's terms start the sums.
  template <class Term>
  void AddIn(int rank, size_t offset) {
    const std::byte* inbox = transport_->inbox(rank);
    strips_[rank].ForEachRun(offset, counts_[rank], [&](std::byte* run, size_t at, size_t bytes) {
      auto* sums = reinterpret_cast<float*>(run);
      const auto* terms = reinterpret_cast<const Term*>(inbox + at);
      for (size_t i = 0; i < bytes / sizeof(Term); ++i) {
        const auto term = static_cast<float>(terms[i]);
        sums[i] = rank == 0 ? term : sums[i] + term;
      }
    });
  }

  const std::unique_ptr<Transport> transport_;
  const int rank_;
  std::vector<Strip> strips_;   // What each rank gives in this op,
  std::vector<size_t> counts_;  // and how many of those bytes in this round.
  Clock::duration busy_{};

  std::atomic<bool> failed_ = false;
  absl::Mutex mutex_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collective>> ConnectCpuRanks(const GroupOptions& options) {
  std::unique_ptr<Transport> transport;
  if (options.size > 1) {
    ASSIGN_OR_RETURN(transport, ConnectSharedMemory(options));
    if (!transport) {
      ASSIGN_OR_RETURN(transport, ConnectGloo(options));
    }
  }
  return std::make_unique<CpuCollective>(std::move(transport), options.rank, options.size);
}

}  // namespace longleaf
