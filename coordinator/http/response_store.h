#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace longleaf {

struct StoredResponse {
  std::string body;  // As it was sent.
  // A serialized v1::Chat: all the turns up to its own, so that it outlives those that it follows.
  std::string conversation;
};

// The responses that `previous_response_id` may name, in memory. Each belongs to a tenant. When it
// is full, the tenant that holds the most loses the one that it used longest ago, so that no tenant
// pushes out a smaller one's. Any thread may call, and nothing blocks.
class ResponseStore {
 public:
  // A small request brings its conversation back into memory, so a longer one is not stored.
  static constexpr size_t kMaxConversationBytes = 8 << 20;

  // A response expires `lifetime` after its last use.
  explicit ResponseStore(size_t capacity_bytes = size_t{256} << 20,
                         absl::Duration lifetime = absl::Hours(24))
      : capacity_bytes_(capacity_bytes), lifetime_(lifetime) {}

  // The id is new.
  void Put(const std::string& tenant, const std::string& id, StoredResponse response);
  // These two fail with NOT_FOUND.
  absl::StatusOr<std::shared_ptr<const StoredResponse>> Use(const std::string& tenant,
                                                            const std::string& id);
  absl::Status Remove(const std::string& tenant, const std::string& id);

 private:
  struct Entry {
    std::string id;
    std::shared_ptr<const StoredResponse> response;
    size_t bytes;
    absl::Time used;
  };
  using Entries = std::list<Entry>;
  struct Holding {
    Entries entries;  // In order of use.
    std::map<std::string, Entries::iterator> by_id;
    size_t bytes = 0;
  };

  absl::StatusOr<Entries::iterator> Find(Holding& holding, const std::string& id);
  void Erase(Holding& holding, Entries::iterator entry);
  void Expire(Holding& holding);

  const size_t capacity_bytes_;
  const absl::Duration lifetime_;
  absl::Mutex mutex_;
  std::map<std::string, Holding> holdings_;  // By tenant, of which there are as many as keys.
  size_t bytes_ = 0;
};

}  // namespace longleaf
