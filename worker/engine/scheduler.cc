#include "worker/engine/scheduler.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace longleaf {
namespace {

// More would only share the same rows, and each would finish later.
constexpr int kLongPromptsAtOnce = 2;

bool Runs(const Sequence& sequence) { return sequence.state >= 0; }
bool IsActive(const Sequence& sequence) { return Runs(sequence) && !sequence.paused; }

// Requests that arrive together, and the choices of one request, read their common start once.
bool WillShareNextPage(const Sequence& reader, const Sequence& waiter, int page_tokens) {
  const int next = reader.table.full;
  return IsActive(reader) && next < reader.table.hashes.size() &&
         next < std::ssize(waiter.Reusable()) / page_tokens &&
         reader.table.hashes[next] == waiter.table.hashes[next];
}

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
  for (const auto& sequence : sequences_) {
    if (sequence->ending) Evict(*sequence);
  }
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
  std::vector<const Sequence*> readers;  // Those with a whole page of known tokens to compute.
  const auto count = [&](const Sequence& sequence) {
    if (sequence.table.full < sequence.table.hashes.size()) readers.push_back(&sequence);
    if (sequence.gap() > limits_.rows) {
      ++long_prompts;
    } else if (sequence.gap() > 1) {
      short_rows += sequence.gap();
    }
  };
  for (const auto& sequence : sequences_) {
    if (IsActive(*sequence)) count(*sequence);
  }

  for (const auto& entry : sequences_) {
    Sequence& sequence = *entry;
    if (Runs(sequence) || sequence.paused || sequence.ending) continue;
    if (IsLong(sequence) ? long_prompts >= kLongPromptsAtOnce : short_rows >= limits_.rows)
      continue;
    const auto reads_for_it = [&](const Sequence* reader) {
      return WillShareNextPage(*reader, sequence, store_.page_tokens());
    };
    if (store_.caches_prefixes() && std::ranges::any_of(readers, reads_for_it)) continue;

    while (!TryAdmit(sequence)) {
      Sequence* victim = VictimFor(sequence, /*within_priority=*/false);
      // Those behind must wait too, or they would take every page that comes free.
      if (victim == nullptr) return;
      Preempt(*victim);
    }
    count(sequence);
  }
}

// The cache loses a sequence from its end, so one page tells, and a long queue costs little.
bool Scheduler::IsLong(const Sequence& sequence) const {
  if (sequence.known() <= limits_.rows) return false;
  const int pages = CeilDiv(sequence.known() - limits_.rows, store_.page_tokens());
  return pages > std::ssize(sequence.Reusable()) / store_.page_tokens() ||
         !store_.FindPage(sequence.table.hashes, sequence.tokens(), pages - 1);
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
  absl::flat_hash_set<const Sequence*> decoding(work_.size());
  for (const Work& work : work_) decoding.insert(work.sequence);
  std::vector<Sequence*> prompts;
  for (const auto& sequence : sequences_) {
    if (IsActive(*sequence) && !decoding.contains(sequence.get())) {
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
  stats.waiting = 0;
  stats.pending_tokens = 0;
  for (const auto& sequence : sequences_) {
    if (sequence->ending) continue;
    stats.waiting += Runs(*sequence) ? 0 : 1;
    stats.pending_tokens += sequence->gap() - 1;
  }
  stats.kv_usage = store_.Pressure();
  stats.preemptions = preemptions_;
  stats.prefix_queries = prefix_queries_;
  stats.prefix_hits = prefix_hits_;
}

}  // namespace longleaf
