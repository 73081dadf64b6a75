// Capturing, instantiating and launching graphs.
#include <cuda_runtime_api.h>

#include "tests/emulator/handles.h"
#include "tests/emulator/state.h"
#include "tests/emulator/streams.h"

namespace longleaf::emulator {
namespace {

struct Executable {
  Graph graph;
  NodePtr last_launch;  // Launches of one executable never overlap.
};

auto& graphs = *new Handles<cudaGraph_t, Graph>;
auto& executables = *new Handles<cudaGraphExec_t, Executable>;

bool AllLeadTo(const Graph& graph, std::set<size_t> reached) {
  for (size_t i = graph.size(); i-- > 0;) {
    if (!reached.contains(i)) return false;
    reached.insert(graph[i].after.begin(), graph[i].after.end());
  }
  return true;
}

cudaError_t FinishCapture(Stream* stream, cudaGraph_t* result) {
  *result = nullptr;
  if (stream == nullptr || !stream->capture) {
    return Refuse(cudaErrorIllegalState, "the stream is not capturing");
  }
  const std::shared_ptr<Capture> capture = stream->capture;
  if (capture->origin != stream) {
    return Invalidate(*capture, cudaErrorStreamCaptureUnmatched,
                      "another stream began the capture");
  }
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    return Refuse(cudaErrorStreamCaptureWrongThread, "another thread began the capture");
  }
  Graph graph = std::move(capture->graph);
  const bool joined = AllLeadTo(graph, stream->captured_tail);
  EndCapture(*capture);
  if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
  if (!joined) return Refuse(cudaErrorStreamCaptureUnjoined, "a forked stream was not joined");
  *result = graphs.Add(std::move(graph));
  return cudaSuccess;
}

cudaError_t LaunchGraph(Executable* executable, Stream* stream) {
  if (executable == nullptr || stream == nullptr) {
    return Refuse(cudaErrorInvalidValue, "no such graph or stream");
  }
  if (stream->capture) {
    return Invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported,
                      "launching a graph during a capture");
  }
  const NodePtr start = Append(*stream, {}, {executable->last_launch});
  std::vector<NodePtr> nodes;
  for (const GraphNode& node : executable->graph) {
    std::vector<NodePtr> after = {start};
    for (const size_t index : node.after) after.push_back(nodes[index]);
    nodes.push_back(Schedule(node.device, node.issue(), after));
  }
  executable->last_launch = Append(*stream, {}, std::move(nodes));
  ++Global().counters[stream->device].graph_launches;
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return RuntimeCall([&] {
    if (handle == nullptr) {
      return Refuse(cudaErrorStreamCaptureUnsupported, "the default stream cannot be captured");
    }
    Stream* stream = FindStream(handle);
    if (stream == nullptr) return cudaErrorInvalidResourceHandle;
    if (stream->capture) return Refuse(cudaErrorIllegalState, "the stream is already capturing");
    stream->capture = std::make_shared<Capture>(Capture{stream, mode, std::this_thread::get_id()});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return RuntimeCall([&] { return FinishCapture(FindStream(stream), graph); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return RuntimeCall([&] {
    const Stream* stream = FindStream(handle);
    if (stream == nullptr) return cudaErrorInvalidResourceHandle;
    *status = cudaStreamCaptureStatusNone;
    if (stream->capture) {
      *status = stream->capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                             : cudaStreamCaptureStatusActive;
    }
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t handle,
                                 unsigned long long /*flags*/) {
  return RuntimeCall([&] {
    const Graph* graph = graphs.Find(handle);
    if (graph == nullptr) return cudaErrorInvalidValue;
    *executable = executables.Add({*graph});
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return RuntimeCall([&] {
    return executables.Find(executable) && FindStream(stream) ? cudaSuccess : cudaErrorInvalidValue;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return RuntimeCall([&] { return LaunchGraph(executables.Find(executable), FindStream(stream)); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return RuntimeCall([&] { return graphs.Remove(graph) ? cudaSuccess : cudaErrorInvalidValue; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return RuntimeCall(
      [&] { return executables.Remove(executable) ? cudaSuccess : cudaErrorInvalidValue; });
}

}  // extern "C"
}  // namespace longleaf::emulator
