#include "worker/engine/scheduler.h"

#include <algorithm>

namespace longleaf {
namespace {

// More would only share the same rows, and each would finish later.
constexpr int kLongPromptsAtOnce = 2;
// How far down the queue a short prompt may be found behind long ones.
constexpr int kAdmissionLookahead = 64;

bool Runs(const Sequence& sequence) { return sequence.state >= 0; }
bool IsActive(const Sequence& sequence) { return Runs(sequence) && !sequence.paused; }

}  // namespace

void Scheduler::Add(std::unique_ptr<Sequence> sequence) {
  const auto place = std::ranges::upper_bound(sequences_, sequence->Order(), {}, &Sequence::Order);
  sequences_.insert(place, std::move(sequence));
}

Sequence* Scheduler::Find(RequestId id) const {
  const auto found = std::ranges::find(sequences_, id, &Sequence::id);
  return found != sequences_.end() ? found->get() : nullptr;
}

std::vector<std::unique_ptr<Sequence>> Scheduler::Remove(
    absl::FunctionRef<bool(const Sequence&)> ended) {
  Sequences removed;
  for (auto& sequence : sequences_) {
    if (!ended(*sequence)) continue;
    Evict(*sequence);
    removed.push_back(std::move(sequence));
  }
  std::erase(sequences_, nullptr);
  return removed;
}

Schedule Scheduler::Next() {
  rows_left_ = limits_.rows;
  logit_rows_left_ = limits_.logit_rows;
  ScheduleDecoding();
  Admit();
  SchedulePrompts();
  return {std::exchange(work_, {}), std::min(rows_left_, logit_rows_left_)};
}

void Scheduler::ScheduleDecoding() {
  for (const auto& sequence : sequences_) {
    if (IsActive(*sequence) && sequence->gap() == 1) Spend(*sequence, Grant(*sequence, 1));
  }
}

void Scheduler::Admit() {
  int long_prompts = 0;
  int short_rows = 0;
  const auto count = [&](const Sequence& sequence) {
    if (sequence.gap() > limits_.rows) {
      ++long_prompts;
    } else if (sequence.gap() > 1) {
      short_rows += sequence.gap();
    }
  };
  for (const auto& sequence : sequences_) {
    if (IsActive(*sequence)) count(*sequence);
  }

  int seen = 0;
  for (const auto& entry : sequences_) {
    Sequence& sequence = *entry;
    if (Runs(sequence) || sequence.paused) continue;
    if (++seen > limits_.running + kAdmissionLookahead) return;
    if (AwaitsSharedPage(sequence)) continue;
    const auto cached = std::ssize(store_.FindPrefix(sequence.table.hashes, sequence.Reusable()));
    const bool is_long = sequence.known() - cached * store_.page_tokens() > limits_.rows;
    if (is_long ? long_prompts >= kLongPromptsAtOnce : short_rows >= limits_.rows) continue;

    while (!TryAdmit(sequence)) {
      Sequence* victim = VictimFor(sequence, /*within_priority=*/false);
      // Those behind must wait too, or they would take every page that comes free.
      if (victim == nullptr) return;
      Preempt(*victim);
    }
    count(sequence);
  }
}

// Requests that arrive together, and the choices of one request, read their common start once.
bool Scheduler::AwaitsSharedPage(const Sequence& sequence) const {
  if (!store_.caches_prefixes()) return false;
  const int pages = static_cast<int>(sequence.Reusable().size()) / store_.page_tokens();
  return std::ranges::any_of(sequences_, [&](const auto& other) {
    const int next = other->table.full;
    return IsActive(*other) && next < std::min(pages, other->table.hashes.size()) &&
           other->table.hashes[next] == sequence.table.hashes[next];
  });
}

// A prompt is admitted only if all of it will fit, beside what the others have yet to take.
bool Scheduler::TryAdmit(Sequence& sequence) {
  if (states_.empty()) return false;
  sequence.computed = store_.SharePrefix(sequence.table, sequence.Reusable());
  Claims claims;
  for (const auto& other : sequences_) {
    if (!Runs(*other) && other.get() != &sequence) continue;
    store_.Claim(other->table, other->computed, other->known(), limits_.rows, claims);
  }
  if (!store_.HasRoom(claims)) {
    Evict(sequence);
    return false;
  }
  sequence.state = states_.Take();
  if (!std::exchange(sequence.started, true)) {
    sequence.usage.cached_tokens = sequence.computed;
    sequence.usage.queue_seconds = absl::ToDoubleSeconds(absl::Now() - sequence.arrival);
    prefix_queries_ += sequence.known();
    prefix_hits_ += sequence.computed;
  }
  return true;
}

// The first in line is sure of half the rows, and the rest go to the shortest, so none starves.
void Scheduler::SchedulePrompts() {
  std::vector<Sequence*> prompts;
  for (const auto& sequence : sequences_) {
    if (IsActive(*sequence) && std::ranges::count(work_, sequence.get(), &Work::sequence) == 0) {
      prompts.push_back(sequence.get());
    }
  }
  if (prompts.empty()) return;
  const Sequence* first = prompts.front();
  int promised = Grant(*first, CeilDiv(rows_left_, 2));
  std::ranges::stable_sort(prompts, {}, [](const Sequence* sequence) {
    return std::pair(sequence->request.priority, sequence->gap());
  });
  for (Sequence* sequence : prompts) {
    if (sequence == first) promised = 0;
    if (Runs(*sequence)) Spend(*sequence, Grant(*sequence, rows_left_ - promised));
  }
}

int Scheduler::Grant(const Sequence& sequence, int most) const {
  if (logit_rows_left_ == 0) return 0;
  const int rows = std::min({most, rows_left_, sequence.gap(), store_.MostRows(sequence.computed)});
  return sequence.Scores(sequence.scored) ? std::min(rows, logit_rows_left_) : rows;
}

void Scheduler::Spend(Sequence& sequence, int rows) {
  if (rows <= 0 || !ReserveOrPreempt(sequence, sequence.computed + rows)) return;
  work_.push_back({&sequence, rows});
  rows_left_ -= rows;
  logit_rows_left_ -= sequence.Scores(sequence.scored) ? rows : 1;
}

bool Scheduler::ReserveOrPreempt(Sequence& sequence, int slots) {
  while (!store_.Reserve(sequence.table, slots)) {
    // With nobody behind it to give way, it waits for those ahead, who will preempt it if need be.
    Sequence* victim = VictimFor(sequence, /*within_priority=*/true);
    if (victim == nullptr) return false;
    Preempt(*victim);
  }
  return true;
}

Sequence* Scheduler::VictimFor(const Sequence& sequence, bool within_priority) const {
  Sequence* victim = nullptr;
  for (const auto& other : sequences_) {
    if (!Runs(*other)) continue;
    const bool yields = within_priority ? other->Order() > sequence.Order()
                                        : other->request.priority > sequence.request.priority;
    if (other->paused) return other.get();
    if (yields) victim = other.get();
  }
  return victim;
}

void Scheduler::Preempt(Sequence& sequence) {
  std::erase_if(work_, [&](const Work& work) { return work.sequence == &sequence; });
  Evict(sequence);
  ++preemptions_;
}

// The tokens are the truth. Its full pages stay cached, so little may need computing again.
void Scheduler::Evict(Sequence& sequence) {
  store_.Release(sequence.table);
  sequence.computed = 0;
  if (Runs(sequence)) states_.Return(std::exchange(sequence.state, -1));
}

absl::Time Scheduler::NextDeadline() const {
  absl::Time next = absl::InfiniteFuture();
  for (const auto& sequence : sequences_) next = std::min(next, sequence->request.deadline);
  return next;
}

void Scheduler::Report(EngineStats& stats) const {
  stats.running = states_.used();
  stats.waiting = static_cast<int>(sequences_.size()) - stats.running;
  stats.pending_tokens = 0;
  for (const auto& sequence : sequences_) stats.pending_tokens += sequence->gap() - 1;
  stats.kv_usage = store_.Pressure();
  stats.preemptions = preemptions_;
  stats.prefix_queries = prefix_queries_;
  stats.prefix_hits = prefix_hits_;
}

}  // namespace longleaf
