// How bytes get from one CPU rank to the others. The collective ops are built on this one step.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/collective.h"

namespace longleaf {

enum class Receivers : uint8_t { kAll, kRoot };

// One thread uses it; any may abort.
class Transport {
 public:
  virtual ~Transport() = default;

  // Where this rank writes its part of the next round. Always of the same size.
  virtual std::span<std::byte> outbox() = 0;
  // One round: rank r gives the first `bytes[r]` of its outbox to the receivers. Not to be called
  // again after it has failed.
  virtual absl::Status Share(std::span<const size_t> bytes, Receivers receivers) = 0;
  // For a receiver: what `rank` gave in the last round, which may be this rank. Aligned to 64
  // bytes.
  virtual const std::byte* inbox(int rank) const = 0;
  // Makes a Share that waits, or that would, fail.
  virtual void Abort() = 0;
};

// Null, on all ranks alike, unless all can map the same memory.
absl::StatusOr<std::unique_ptr<Transport>> ConnectSharedMemory(const GroupOptions& options);
absl::StatusOr<std::unique_ptr<Transport>> ConnectGloo(const GroupOptions& options);

}  // namespace longleaf
