// A meeting point for the ranks of one group that are threads of one process.
//
// Such ranks share the driver's locks, and their GPUs are peers. Freeing memory, or loading a
// kernel at its first launch, can then wait for a collective on any of their GPUs while keeping
// another rank from launching its side of it. So they meet before and after each launch of a
// collective: nobody does anything else while some have launched and others have not.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace longleaf {

// Each rank has its own, and all are made before the first Meet.
class Lockstep {
 public:
  explicit Lockstep(const std::string& group);

  // Returns when all have called as often as this rank, or when `keep_waiting` says no.
  void Meet(absl::FunctionRef<bool(absl::Duration waited)> keep_waiting);

  // Whether any ranks of this process keep step with each other.
  static bool InUse();

 private:
  struct Party;
  struct Registry;

  std::shared_ptr<Party> party_;
  int64_t meetings_ = 0;
};

}  // namespace longleaf
