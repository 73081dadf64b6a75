#include "coordinator/http/response_store.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/status.h"

namespace longleaf {
namespace {

constexpr size_t kEntryBytes = 512;  // The nodes and the ids.

}  // namespace

void ResponseStore::Put(const std::string& tenant, const std::string& id, StoredResponse response) {
  const size_t bytes = kEntryBytes + response.body.capacity() + response.conversation.capacity();
  const absl::MutexLock lock(&mutex_);
  Holding& holding = holdings_[tenant];
  holding.by_id[id] = holding.entries.insert(
      holding.entries.end(),
      {id, std::make_shared<const StoredResponse>(std::move(response)), bytes, absl::Now()});
  holding.bytes += bytes;
  bytes_ += bytes;

  for (auto& [owner, held] : holdings_) Expire(held);
  while (bytes_ > capacity_bytes_) {
    const auto size = [](const auto& owned) { return owned.second.bytes; };
    Holding& largest = std::ranges::max_element(holdings_, {}, size)->second;
    Erase(largest, largest.entries.begin());
  }
}

absl::StatusOr<std::shared_ptr<const StoredResponse>> ResponseStore::Use(const std::string& tenant,
                                                                         const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  Holding& holding = holdings_[tenant];
  ASSIGN_OR_RETURN(const Entries::iterator entry, Find(holding, id));
  entry->used = absl::Now();
  holding.entries.splice(holding.entries.end(), holding.entries, entry);
  return entry->response;
}

absl::Status ResponseStore::Remove(const std::string& tenant, const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  Holding& holding = holdings_[tenant];
  ASSIGN_OR_RETURN(const Entries::iterator entry, Find(holding, id));
  Erase(holding, entry);
  return absl::OkStatus();
}

absl::StatusOr<ResponseStore::Entries::iterator> ResponseStore::Find(Holding& holding,
                                                                     const std::string& id) {
  Expire(holding);
  if (const auto found = holding.by_id.find(id); found != holding.by_id.end()) return found->second;
  return absl::NotFoundError(
      "no such response: it was not stored, has expired, or was made by another coordinator; send "
      "the whole conversation as the input");
}

void ResponseStore::Erase(Holding& holding, Entries::iterator entry) {
  holding.bytes -= entry->bytes;
  bytes_ -= entry->bytes;
  holding.by_id.erase(entry->id);
  holding.entries.erase(entry);
}

void ResponseStore::Expire(Holding& holding) {
  const absl::Time oldest = absl::Now() - lifetime_;
  while (!holding.entries.empty() && holding.entries.front().used <= oldest) {
    Erase(holding, holding.entries.begin());
  }
}

}  // namespace longleaf
