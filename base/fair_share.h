#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"

namespace longleaf {

// Counts what each tenant has of a bounded thing, such as places in a queue. When the bound is
// reached, only tenants with their even share are refused, so one of them cannot shut out the rest.
// With n tenants, the total therefore stays below `bound` times 1 + 1/2 + ... + 1/n, plus n.
class FairShare {
 public:
  void Add(const std::string& tenant, int change) {
    total_ += change;
    if ((counts_[tenant] += change) == 0) counts_.erase(tenant);
  }
  bool Admits(const std::string& tenant, int bound) const {
    const auto own = counts_.find(tenant);
    return total_ < bound || own == counts_.end() || own->second * std::ssize(counts_) < bound;
  }
  int total() const { return total_; }

 private:
  absl::flat_hash_map<std::string, int> counts_;
  int total_ = 0;
};

}  // namespace longleaf
