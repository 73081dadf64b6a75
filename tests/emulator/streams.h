// Streams, and their capture into graphs.
#pragma once

#include <driver_types.h>

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "tests/emulator/scheduler.h"

namespace longleaf::emulator {

// Makes an operation's task when it is issued: at once, or at each launch of its graph.
using Issue = std::function<Task()>;

struct GraphNode {
  int device;
  Issue issue;
  std::set<size_t> after;  // Indices of earlier nodes.
};

using Graph = std::vector<GraphNode>;

struct Stream;

struct Capture {
  Stream* origin;  // Null once the capture has ended.
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Graph graph;
  bool invalidated = false;
};

struct Stream {
  int device;
  bool blocking;  // Whether it keeps order with the default stream.
  NodePtr tail;
  std::shared_ptr<Capture> capture;
  std::set<size_t> captured_tail;
};

// Null if the handle names no living stream.
Stream* FindStream(cudaStream_t handle);

// Queues or captures an operation on a stream, which must be the current device's.
cudaError_t EnqueueIssue(cudaStream_t handle, Issue issue);
cudaError_t Enqueue(cudaStream_t handle, std::function<void()> run);

// Puts a task at the end of a stream that is not capturing.
NodePtr Append(Stream& stream, Task task, std::vector<NodePtr> after = {});

void SynchroniseDevice(int device);

// Spoils the capture and refuses the call.
cudaError_t Invalidate(Capture& capture, cudaError_t error, const std::string& why);

// For calls that are unsafe while this thread captures, or while any thread does in global mode.
cudaError_t RefuseDuringCapture(const std::string& call);

// Takes every stream out of `capture`.
void EndCapture(Capture& capture);

}  // namespace longleaf::emulator
