// Queued device work, as a graph of dependencies. Nothing runs until the host waits or polls, and
// then in an order chosen by the seed from all that the dependencies allow.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace longleaf::emulator {

struct Task {
  std::function<void()> run;    // Empty for a node that only joins others.
  std::function<bool()> ready;  // Empty unless it also waits for other ranks.
  bool is_kernel = false;       // So a dependent launch may start before it has ended.
  // Starts a dependent launch early, and says whether that in turn lets the next one start.
  std::function<bool()> run_ahead;
};

struct Node;
using NodePtr = std::shared_ptr<Node>;

// Null entries of `after` are ignored.
NodePtr Schedule(int device, Task task, const std::vector<NodePtr>& after);

// Whether `node` has run; null has. The first poll of a node says no, as it would on a GPU, and
// later ones run what they can.
bool Poll(const NodePtr& node);

// These release the lock while they wait for other threads, and fail on a deadlock.
void Wait(NodePtr node);
void WaitUntil(const std::function<bool()>& done);
void WaitForDevice(int device);

// Wakes waiting threads after a change that may let them go on.
void NotifyProgress();

}  // namespace longleaf::emulator
