#include "tests/emulator/scheduler.h"

#include <chrono>
#include <condition_variable>
#include <map>
#include <utility>

#include "tests/emulator/memory.h"
#include "tests/emulator/state.h"

namespace longleaf::emulator {

struct Node {
  int64_t id;  // Rises in the order of issue.
  int device;
  Task task;
  std::vector<NodePtr> after;
  std::vector<Node*> dependents;
  int unfinished_dependencies = 0;
  int64_t awaited_in_round = 0;
  bool polled = false;
  bool done = false;
};

namespace {

struct Queue {
  std::map<int64_t, NodePtr> pending;
  std::vector<Node*> unblocked;
  std::condition_variable_any progress;
  int64_t last_id = 0;
  int64_t round = 0;
};

Queue& queue = *new Queue;

void MarkAwaited(Node* target) {
  ++queue.round;
  for (std::vector<Node*> stack = {target}; !stack.empty();) {
    Node* node = stack.back();
    stack.pop_back();
    if (std::exchange(node->awaited_in_round, queue.round) == queue.round) continue;
    for (const NodePtr& earlier : node->after) stack.push_back(earlier.get());
  }
}

// Seed 0 runs what the host awaits before anything else, newest first. Seed 1 does the opposite.
std::pair<int64_t, int64_t> Priority(const Node& node) {
  const int64_t awaited = node.awaited_in_round == queue.round ? 1 : 0;
  if (Global().settings.seed == 0) return {awaited, node.id};
  if (Global().settings.seed == 1) return {-awaited, -node.id};
  return {0, static_cast<int64_t>(Global().random())};
}

Node* ChooseNext() {
  Node* best = nullptr;
  std::pair<int64_t, int64_t> best_priority;
  for (Node* node : queue.unblocked) {
    if (node->task.ready && !node->task.ready()) continue;
    const auto priority = Priority(*node);
    if (best == nullptr || priority > best_priority) {
      best = node;
      best_priority = priority;
    }
  }
  return best;
}

// Before a kernel does anything, those after it go as far as their dependency waits.
void RunDependentsAhead(const Node& node) {
  for (const Node* next : node.dependents) {
    if (next->task.run_ahead && next->unfinished_dependencies == 1 && next->task.run_ahead()) {
      RunDependentsAhead(*next);
    }
  }
}

void Run(Node* node) {
  if (node->task.run) {
    OpenDevice(node->device);
    if (node->task.is_kernel) RunDependentsAhead(*node);
    node->task.run();
  }
  node->done = true;
  node->task = {};
  node->after.clear();
  std::erase(queue.unblocked, node);
  for (Node* dependent : node->dependents) {
    if (--dependent->unfinished_dependencies == 0) queue.unblocked.push_back(dependent);
  }
  queue.pending.erase(node->id);
  NotifyProgress();
}

bool Advance(const NodePtr& target) {
  MarkAwaited(target.get());
  while (!target->done) {
    Node* next = ChooseNext();
    if (next == nullptr) break;
    Run(next);
  }
  OpenDevice(kHost);
  return target->done;
}

}  // namespace

NodePtr Schedule(int device, Task task, const std::vector<NodePtr>& after) {
  auto node = std::make_shared<Node>(Node{++queue.last_id, device, std::move(task)});
  for (const NodePtr& earlier : after) {
    if (earlier == nullptr || earlier->done) continue;
    node->after.push_back(earlier);
    earlier->dependents.push_back(node.get());
    ++node->unfinished_dependencies;
  }
  if (node->after.empty()) queue.unblocked.push_back(node.get());
  queue.pending[node->id] = node;
  NotifyProgress();
  return node;
}

bool Poll(const NodePtr& node) {
  return node == nullptr || node->done || (std::exchange(node->polled, true) && Advance(node));
}

void Wait(NodePtr node) {
  if (node != nullptr) WaitUntil([&] { return Advance(node); });
}

void WaitUntil(const std::function<bool()>& done) {
  const std::chrono::milliseconds patience(Global().settings.hang_ms);
  while (!done()) {
    if (queue.progress.wait_for(Global().mutex, patience) == std::cv_status::timeout && !done()) {
      Fail("deadlock: a blocking call waits for a rank that does not come");
    }
  }
}

void WaitForDevice(int device) {
  std::vector<NodePtr> work;
  for (const auto& [id, node] : queue.pending) {
    if (node->device == device) work.push_back(node);
  }
  Wait(Schedule(device, {}, work));
}

void NotifyProgress() { queue.progress.notify_all(); }

}  // namespace longleaf::emulator
