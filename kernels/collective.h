// Communication between the ranks of one group.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/tensor.h"

namespace longleaf {

// Gives one message and waits for every rank's, in rank order. It runs over the control plane, and
// is how ranks find each other; all must call it the same number of times.
using Exchange = std::function<absl::StatusOr<std::vector<std::string>>(std::string message)>;

struct GroupOptions {
  int rank = 0;
  int size = 1;
  Exchange exchange;
  std::string address = "127.0.0.1";  // Of this host, as the other ranks reach it.
  bool share_memory = true;           // Between CPU ranks that turn out to be on one host.
  // A last resort: the control plane aborts a group that has lost a rank long before this.
  absl::Duration timeout = absl::Minutes(10);
};

// Ops take device memory and queue with those of the Backend that made the collective. All ranks
// issue the same ops in the same order. After a failure ops do nothing, and status() tells why.
class Collective {
 public:
  virtual ~Collective() = default;

  // From rank 0. If it fails, status() says so at once, or later ops find `data` full of 0xFF.
  virtual void Broadcast(void* data, size_t bytes) = 0;
  // Rank r has filled columns `owned[r]` of `whole`; afterwards every rank has them all. Ranges
  // start at multiples of 16 columns, and may be uneven, empty and in any order.
  virtual void AllGather(Tensor whole, std::span<const Range> owned) = 0;
  // The same, but only rank 0 is sure to have them all.
  virtual void Gather(Tensor whole, std::span<const Range> owned) = 0;
  // Sums float32 in place. All ranks get the same bits.
  virtual void AllReduce(Tensor values) = 0;
  // The same in half the bytes, where bf16 holds every term and every sum exactly.
  virtual void AllReduceInBf16(Tensor values) = 0;

  virtual absl::Status status() = 0;
  // Time spent in the ops so far, waiting included, as of the last Backend::Await. It may be
  // estimated from a sample of them.
  virtual double seconds() const = 0;
  // Makes waiting and later ops fail with `reason`. Unlike the rest, safe from any thread.
  virtual void Abort(const absl::Status& reason) = 0;
};

}  // namespace longleaf
