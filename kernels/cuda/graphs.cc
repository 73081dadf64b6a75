#include "kernels/cuda/graphs.h"

#include "kernels/cuda/communicator.h"

namespace longleaf {

void GraphCache::Replay(uint64_t key, absl::FunctionRef<void()> ops) {
  if (LaunchIfKnown(key, ops)) return;
  // Not under the lock: launches block behind a lost rank, until Clear's caller aborts the group.
  seen_group_ = nullptr;
  ops();
  Remember(key, seen_group_);
}

void GraphCache::Clear() {
  const absl::MutexLock lock(&mutex_);
  entries_.clear();
}

bool GraphCache::LaunchIfKnown(uint64_t key, absl::FunctionRef<void()> ops) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return false;
  Entry& entry = found->second;
  entry.last_use = ++clock_;
  if (!entry.executable) entry.executable = Capture(ops);
  if (!entry.executable) return true;
  const auto launch = [&] {
    device_.Check(cudaGraphLaunch(entry.executable.get(), device_.stream()), "launching a graph");
  };
  entry.group != nullptr ? entry.group->InLockstep(launch) : launch();
  return true;
}

GraphCache::Executable GraphCache::Capture(absl::FunctionRef<void()> ops) {
  cudaStream_t stream = device_.stream();
  // The global mode would also forbid the other ranks' threads to allocate or to wait.
  if (!device_.Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
                     "starting a capture")) {
    return nullptr;
  }
  ops();
  cudaGraph_t captured = nullptr;
  device_.Check(cudaStreamEndCapture(stream, &captured), "capturing a step");
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
  // After a failure, some op may be missing from the graph.
  if (!device_.status().ok()) return nullptr;
  cudaGraphExec_t executable = nullptr;
  if (!device_.Check(cudaGraphInstantiate(&executable, captured, 0), "instantiating a graph")) {
    return nullptr;
  }
  // Otherwise the first launch would allocate, perhaps while another rank's kernel waits for it.
  device_.Check(cudaGraphUpload(executable, stream), "uploading a graph");
  return Executable(executable);
}

void GraphCache::Remember(uint64_t key, Communicator* group) {
  const absl::MutexLock lock(&mutex_);
  int count = 0;
  auto oldest = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->second.group != group) continue;
    if (count++ == 0 || entry->second.last_use < oldest->second.last_use) oldest = entry;
  }
  if (count == kCapacity) entries_.erase(oldest);
  entries_[key] = {group, ++clock_};
}

}  // namespace longleaf
