#include "kernels/cuda/lockstep.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace longleaf {
namespace {

// Ranks in step arrive within microseconds. One that is this late is loading or capturing.
constexpr absl::Duration kSpinTime = absl::Milliseconds(2);
constexpr absl::Duration kNap = absl::Microseconds(100);

}  // namespace

struct Lockstep::Party {
  std::atomic<int> size = 0;
  std::atomic<int64_t> arrivals = 0;
};

struct Lockstep::Registry {
  static Registry& Get() {
    static auto& registry = *new Registry;
    return registry;
  }

  absl::Mutex mutex;
  std::map<std::string, std::weak_ptr<Party>> parties;
};

bool Lockstep::InUse() {
  auto& [mutex, parties] = Registry::Get();
  const absl::MutexLock lock(&mutex);
  return std::ranges::any_of(parties,
                             [](const auto& entry) { return entry.second.use_count() > 1; });
}

Lockstep::Lockstep(const std::string& group) {
  auto& [mutex, parties] = Registry::Get();
  const absl::MutexLock lock(&mutex);
  std::erase_if(parties, [](const auto& entry) { return entry.second.expired(); });
  party_ = parties[group].lock();
  if (party_ == nullptr) parties[group] = party_ = std::make_shared<Party>();
  ++party_->size;
}

void Lockstep::Meet(absl::FunctionRef<bool(absl::Duration waited)> keep_waiting) {
  const int64_t everyone = ++meetings_ * party_->size;
  if (++party_->arrivals >= everyone) return;
  const absl::Time start = absl::Now();
  while (party_->arrivals < everyone) {
    const absl::Duration waited = absl::Now() - start;
    if (!keep_waiting(waited)) return;
    waited < kSpinTime ? std::this_thread::yield() : absl::SleepFor(kNap);
  }
}

}  // namespace longleaf
