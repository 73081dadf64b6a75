// Ranks of one host, threads or processes, meet in a System V segment. Unlike a file in /dev/shm it
// is not bound by a container's small tmpfs, and Linux lets others attach to it after it has been
// marked for removal, so it goes with its last user even if all of them are killed.
#include <linux/futex.h>
#include <sched.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <random>
#include <sstream>

#include "base/status.h"
#include "kernels/cpu/transport.h"

namespace longleaf {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kSlotBytes = size_t{256} << 10;  // Stays in a core's L2 cache.

// A wait spins, then yields, which lets a rank that shares the core catch up, and only then sleeps:
// a wake-up costs more than most waits in a step last.
constexpr int kSpins = 64;
constexpr auto kYieldTime = std::chrono::microseconds(500);
constexpr timespec kSleepTime = {.tv_nsec = 50'000'000};

// A new segment is all zeros. Two slots for each rank follow it.
struct Header {
  alignas(128) std::atomic<uint32_t> arrivals;  // Of all ranks in all rounds; wraps around.
  std::atomic<uint32_t> sleepers;
  alignas(128) std::atomic<bool> aborted;
  uint64_t nonce;  // Tells the segment from one with the same id on another host.
};

struct Detach {
  void operator()(Header* header) const { shmdt(header); }
};
using Segment = std::unique_ptr<Header, Detach>;

size_t SegmentBytes(int ranks) { return sizeof(Header) + 2 * kSlotBytes * ranks; }

Segment Attach(int id) {
  void* address = shmat(id, nullptr, 0);
  return Segment(reinterpret_cast<intptr_t>(address) == -1 ? nullptr
                                                           : static_cast<Header*>(address));
}

// Sets `invitation` to what the other ranks need to find the segment.
Segment CreateSegment(int ranks, std::string& invitation) {
  const int id = shmget(IPC_PRIVATE, SegmentBytes(ranks), IPC_CREAT | 0600);
  if (id < 0) return nullptr;
  Segment segment = Attach(id);
  shmctl(id, IPC_RMID, nullptr);
  if (!segment) return nullptr;
  std::random_device random;
  segment->nonce = uint64_t{random()} << 32 | random();
  invitation = Cat(id, " ", segment->nonce);
  return segment;
}

Segment OpenSegment(int ranks, const std::string& invitation) {
  int id = 0;
  uint64_t nonce = 0;
  if (!(std::istringstream(invitation) >> id >> nonce)) return nullptr;
  shmid_ds about{};
  if (shmctl(id, IPC_STAT, &about) != 0 || about.shm_segsz != SegmentBytes(ranks)) return nullptr;
  Segment segment = Attach(id);
  return segment && segment->nonce == nonce ? std::move(segment) : nullptr;
}

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A round is one barrier. Rounds take turns between a rank's two slots, and no rank can be two
// rounds ahead of another, so nobody writes a slot that is still being read.
class SharedMemory final : public Transport {
 public:
  SharedMemory(Segment segment, const GroupOptions& options)
      : header_(std::move(segment)),
        rank_(options.rank),
        size_(options.size),
        timeout_(absl::ToChronoNanoseconds(options.timeout)) {}
  // A rank that leaves will not come to another round.
  ~SharedMemory() override { Abort(); }

  std::span<std::byte> outbox() override { return {Slot(rounds_ + 1, rank_), kSlotBytes}; }
  const std::byte* inbox(int rank) const override { return Slot(rounds_, rank); }

  absl::Status Share(std::span<const size_t> /*bytes*/, Receivers /*receivers*/) override {
    ++rounds_;
    if (++header_->arrivals != goal()) return Wait();
    if (header_->sleepers > 0) WakeAll();
    return absl::OkStatus();
  }

  void Abort() override {
    header_->aborted = true;
    WakeAll();
  }

 private:
  std::byte* Slot(uint32_t round, int rank) const {
    return reinterpret_cast<std::byte*>(header_.get() + 1) + (2 * rank + round % 2) * kSlotBytes;
  }
  uint32_t goal() const { return rounds_ * size_; }
  bool Reached(uint32_t arrivals) const { return static_cast<int32_t>(arrivals - goal()) >= 0; }

  absl::Status Wait() {
    for (int spin = 0; spin < kSpins; ++spin) {
      if (Reached(header_->arrivals)) return absl::OkStatus();
      Relax();
    }
    const Clock::time_point start = Clock::now();
    while (true) {
      // In this order, since a rank may complete the round and then leave.
      const bool aborted = header_->aborted;
      const uint32_t arrivals = header_->arrivals;
      if (Reached(arrivals)) return absl::OkStatus();
      if (aborted) return absl::UnavailableError("another rank has left the group");
      const Clock::duration waited = Clock::now() - start;
      if (waited > timeout_) return absl::UnavailableError("timed out waiting for another rank");
      if (waited < kYieldTime) {
        sched_yield();
      } else {
        Sleep(arrivals);
      }
    }
  }

  // Returns at once if more ranks have come than `arrivals`.
  void Sleep(uint32_t arrivals) {
    ++header_->sleepers;
    syscall(SYS_futex, &header_->arrivals, FUTEX_WAIT, arrivals, &kSleepTime);
    --header_->sleepers;
  }
  void WakeAll() { syscall(SYS_futex, &header_->arrivals, FUTEX_WAKE, INT_MAX); }

  const Segment header_;
  const int rank_;
  const uint32_t size_;
  const Clock::duration timeout_;
  uint32_t rounds_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectSharedMemory(const GroupOptions& options) {
  Segment segment;
  std::string invitation;
  if (options.rank == 0 && options.share_memory) segment = CreateSegment(options.size, invitation);
  ASSIGN_OR_RETURN(const std::vector<std::string> invitations, options.exchange(invitation));
  if (options.rank != 0 && options.share_memory) {
    segment = OpenSegment(options.size, invitations.front());
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> answers,
                   options.exchange(segment ? "attached" : ""));
  if (std::ranges::count(answers, "attached") != options.size) return nullptr;
  return std::make_unique<SharedMemory>(std::move(segment), options);
}

}  // namespace longleaf
