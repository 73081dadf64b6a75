#include "worker/grammar/grammar_cache.h"

#include <algorithm>

#include "base/status.h"

namespace longleaf {
namespace {

constexpr int kThreads = 4;
// So that one tenant's slow grammars cannot hold up another's.
constexpr int kThreadsPerTenant = 3;
constexpr size_t kMaxBytes = size_t{256} << 20;
constexpr size_t kEntryBytes = 1024;

}  // namespace

GrammarCache::~GrammarCache() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
  for (const TrialProcess* trial : busy_trials_) trial->Abort();
  changed_.SignalAll();
}

void GrammarCache::Get(const std::string& tag, int vocabulary, const std::string& tenant,
                       const std::shared_ptr<Receiver>& receiver) {
  const absl::MutexLock lock(&mutex_);
  if (const auto known = by_tag_.find(tag); known != by_tag_.end()) {
    const Entries::iterator entry = known->second;
    if (!entry->result) return entry->receivers.push_back(receiver);
    finished_.splice(finished_.end(), finished_, entry);
    return (*receiver)(*entry->result);
  }
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    const bool abandoned = std::ranges::all_of(entry->receivers, &std::weak_ptr<Receiver>::expired);
    entry = abandoned ? Erase(waiting_, entry) : std::next(entry);
  }
  const auto entry = waiting_.insert(waiting_.end(), {tag, tenant, {receiver}});
  by_tag_[entry->tag] = entry;
  while (threads_.size() < kThreads) threads_.emplace_back(&GrammarCache::Work, this, vocabulary);
  changed_.Signal();
}

void GrammarCache::Work(int vocabulary) {
  const absl::MutexLock lock(&mutex_);
  while (!stopping_) {
    const std::optional<Entries::iterator> entry = Next();
    if (!entry) {
      changed_.Wait(&mutex_);
      continue;
    }
    mutex_.Unlock();
    Result result = Compile((*entry)->tag, vocabulary);
    mutex_.Lock();
    if (!stopping_) Finish(*entry, std::move(result));
  }
}

std::optional<GrammarCache::Entries::iterator> GrammarCache::Next() {
  const auto entry = std::ranges::find_if(waiting_, [&](const Entry& each) {
    return std::ranges::count(compiling_, each.tenant, &Entry::tenant) < kThreadsPerTenant;
  });
  if (entry == waiting_.end()) return std::nullopt;
  compiling_.splice(compiling_.end(), waiting_, entry);
  return entry;
}

GrammarCache::Result GrammarCache::Compile(const std::string& tag, int vocabulary) {
  std::call_once(loaded_, [&] {
    tokens_ = read_tokens_ ? read_tokens_() : absl::NotFoundError("it has none");
    if (!tokens_.ok()) return;
    tokens_->resize(vocabulary);
    compiler_.emplace(*tokens_);
  });
  if (!tokens_.ok()) {
    return absl::FailedPreconditionError(Cat(
        "a constraint needs the model's tokenizer on the worker: ", tokens_.status().message()));
  }
  RETURN_IF_ERROR(Try(tag));
  return compiler_->Compile(tag);
}

absl::Status GrammarCache::Try(const std::string& tag) {
  std::unique_ptr<TrialProcess> trial;
  {
    const absl::MutexLock lock(&mutex_);
    if (!idle_trials_.empty()) {
      trial = std::move(idle_trials_.back());
      idle_trials_.pop_back();
    }
  }
  if (!trial || !trial->alive()) {
    ASSIGN_OR_RETURN(trial, TrialProcess::Start(*tokens_));
  }
  const absl::MutexLock lock(&mutex_);
  if (stopping_) return absl::CancelledError();
  busy_trials_.push_back(trial.get());
  mutex_.Unlock();
  absl::Status verdict = trial->Try(tag);
  mutex_.Lock();
  std::erase(busy_trials_, trial.get());
  if (trial->alive()) idle_trials_.push_back(std::move(trial));
  return verdict;
}

void GrammarCache::Finish(Entries::iterator entry, Result result) {
  for (const auto& waiter : std::exchange(entry->receivers, {})) {
    if (const auto receiver = waiter.lock()) (*receiver)(result);
  }
  // A refusal is remembered too, unless the grammar was not at fault.
  if (!result.ok() && !absl::IsInvalidArgument(result.status())) {
    Erase(compiling_, entry);
    return;
  }
  entry->bytes = kEntryBytes + entry->tag.size() + (result.ok() ? MemoryOf(**result) : 0);
  entry->result = std::move(result);
  bytes_ += entry->bytes;
  finished_.splice(finished_.end(), compiling_, entry);
  while (bytes_ > kMaxBytes) Erase(finished_, finished_.begin());
}

GrammarCache::Entries::iterator GrammarCache::Erase(Entries& list, Entries::iterator entry) {
  bytes_ -= entry->bytes;
  by_tag_.erase(entry->tag);
  return list.erase(entry);
}

}  // namespace longleaf
