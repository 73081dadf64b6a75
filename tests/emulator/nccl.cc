// Stands in for libnccl, for ranks that are threads of one process.
#include <cuda_bf16.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tests/emulator/handles.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/nccl_faults.h"
#include "tests/emulator/state.h"
#include "tests/emulator/streams.h"

namespace longleaf::emulator {
namespace {

enum class Kind { kBroadcast, kAllReduce, kAllGather, kSend, kRecv };

// What all ranks must agree on.
struct Signature {
  Kind kind;
  size_t count;
  ncclDataType_t type;
  int root = 0;  // Or the peer.

  bool operator==(const Signature&) const = default;
};

struct Call {
  Signature signature;
  const void* send;
  void* receive;
  cudaStream_t stream;
};

struct Meeting {
  Signature signature;
  std::map<int, std::vector<char>> sent;  // By rank.
  int served = 0;
};

// The ranks that share a unique id.
struct Clique {
  int size = 0;
  std::map<int, int> devices;  // By rank.
  ncclResult_t error = ncclSuccess;
  std::map<int64_t, Meeting> meetings;  // By position in each rank's order of calls.
  // Sent and not yet received, by sender and receiver.
  std::map<std::pair<int, int>, std::deque<std::vector<char>>> messages;

  bool Settled() const { return error != ncclSuccess || std::cmp_equal(devices.size(), size); }
};

struct Rank {
  std::shared_ptr<Clique> clique;
  int index;
  int device;
  bool blocking;
  bool in_progress = true;  // The last call has not yet been reported as complete.
  bool polled = false;
  bool connected = false;
  bool finalized = false;
  bool aborted = false;
  ncclResult_t error = ncclSuccess;
  std::set<int> peers;         // Connected for sends and receives.
  std::vector<Call> deferred;  // Accepted, but on no stream yet.
  int64_t sends_issued = 0;
  int64_t receives_issued = 0;
  int64_t completed = 0;
  std::shared_ptr<int> graph_token = std::make_shared<int>();  // Graphs hold copies.
};

using RankPtr = std::shared_ptr<Rank>;

auto& cliques = *new std::vector<std::shared_ptr<Clique>>;  // A unique id is an index plus one.
auto& ranks = *new Handles<ncclComm_t, RankPtr>;
NcclFaults faults;
thread_local int group_depth = 0;
thread_local std::vector<RankPtr> group;

RankPtr FindRank(ncclComm_t handle) { return ranks.Find(handle) ? *ranks.Find(handle) : nullptr; }

ncclResult_t Unknown() { return Refuse(ncclInvalidArgument, "no such communicator"); }

size_t Bytes(const Signature& signature) {
  static constexpr size_t kSizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return signature.count * kSizes[signature.type];
}

// As in a ring, the rank at which a sum starts depends on the element's place in the buffer, and
// each step rounds to the buffer's type.
template <typename T>
void Sum(const Meeting& meeting, void* out) {
  std::vector<const T*> inputs;
  for (const auto& [rank, data] : meeting.sent)
    inputs.push_back(reinterpret_cast<const T*>(data.data()));
  for (size_t i = 0; i < meeting.signature.count; ++i) {
    const size_t first = i * inputs.size() / meeting.signature.count;
    T total = inputs[first][i];
    for (size_t step = 1; step < inputs.size(); ++step)
      total += inputs[(first + step) % inputs.size()][i];
    static_cast<T*>(out)[i] = total;
  }
}

auto SumFor(ncclDataType_t type) -> void (*)(const Meeting&, void*) {
  if (type == ncclFloat32) return Sum<float>;
  if (type == ncclBfloat16) return Sum<__nv_bfloat16>;
  if (type == ncclInt32 || type == ncclUint32) return Sum<uint32_t>;
  if (type == ncclInt64 || type == ncclUint64) return Sum<uint64_t>;
  return nullptr;
}

bool Sends(const Rank& rank, const Signature& signature) {
  if (signature.kind == Kind::kBroadcast) return signature.root == rank.index;
  return signature.kind != Kind::kRecv;
}

void Send(Rank& rank, const Call& call, int64_t position) {
  Meeting& meeting =
      rank.clique->meetings.try_emplace(position, Meeting{call.signature}).first->second;
  if (meeting.signature != call.signature) {
    Fail("mismatched collectives: ranks differ in kind, count, type or root at call " +
         std::to_string(position));
  }
  const char* data = static_cast<const char*>(call.send);
  meeting.sent[rank.index].assign(data,
                                  data + (Sends(rank, call.signature) ? Bytes(call.signature) : 0));
}

void Receive(Rank& rank, const Call& call, int64_t position) {
  Meeting& meeting = rank.clique->meetings.at(position);
  if (call.signature.kind == Kind::kAllReduce) {
    SumFor(call.signature.type)(meeting, call.receive);
  } else {
    char* out = static_cast<char*>(call.receive);
    for (const auto& [sender, data] : meeting.sent) out = std::copy(data.begin(), data.end(), out);
  }
  if (++meeting.served == rank.clique->size) rank.clique->meetings.erase(position);
}

// Two tasks, so that each touches its own device alone. An abort lets both finish, and
// leaves rubbish where the result would have gone.
cudaError_t EnqueueCollective(const RankPtr& rank, const Call& call) {
  const cudaError_t error = EnqueueIssue(call.stream, [rank, call, token = rank->graph_token] {
    const int64_t position = rank->sends_issued++;
    return Task{.run =
                    [=] {
                      if (!rank->aborted) Send(*rank, call, position);
                    },
                .ready = [=] { return rank->aborted || rank->completed == position; }};
  });
  if (error != cudaSuccess) return error;
  return EnqueueIssue(call.stream, [rank, call] {
    const int64_t position = rank->receives_issued++;
    const auto run = [=] {
      if (rank->aborted) {
        std::memset(call.receive, 0x5A, Bytes(call.signature));
      } else {
        Receive(*rank, call, position);
      }
      ++rank->completed;
    };
    const auto ready = [=] {
      const Clique& clique = *rank->clique;
      return rank->aborted || std::cmp_equal(clique.meetings.at(position).sent.size(), clique.size);
    };
    return Task{.run = run, .ready = ready, .is_kernel = true};
  });
}

// As with a message too large for NCCL's buffers, a send ends only once it has been received.
cudaError_t EnqueueSend(const RankPtr& rank, const Call& call) {
  auto* messages = &rank->clique->messages[{rank->index, call.signature.root}];
  const cudaError_t error = Enqueue(call.stream, [=, token = rank->graph_token] {
    const char* data = static_cast<const char*>(call.send);
    if (!rank->aborted) messages->emplace_back(data, data + Bytes(call.signature));
  });
  if (error != cudaSuccess) return error;
  return EnqueueIssue(call.stream, [=] {
    return Task{.ready = [=] { return rank->aborted || messages->empty(); }};
  });
}

cudaError_t EnqueueRecv(const RankPtr& rank, const Call& call) {
  auto* messages = &rank->clique->messages[{call.signature.root, rank->index}];
  const auto run = [=] {
    const size_t bytes = Bytes(call.signature);
    if (rank->aborted) {
      std::memset(call.receive, 0x5A, bytes);
      return;
    }
    if (messages->front().size() != bytes) Fail("a send and its receive differ in size");
    std::memcpy(call.receive, messages->front().data(), bytes);
    messages->pop_front();
  };
  return EnqueueIssue(call.stream, [=, token = rank->graph_token] {
    return Task{run, [=] { return rank->aborted || !messages->empty(); }};
  });
}

cudaError_t EnqueueCall(const RankPtr& rank, const Call& call) {
  const Kind kind = call.signature.kind;
  if (kind != Kind::kSend && kind != Kind::kRecv) return EnqueueCollective(rank, call);
  // NCCL connects two peers, with buffers of their own, when they first talk.
  if (rank->peers.insert(call.signature.root).second) ++Global().counters[rank->device].allocations;
  return kind == Kind::kSend ? EnqueueSend(rank, call) : EnqueueRecv(rank, call);
}

// A group of calls is one launch.
ncclResult_t EnqueueDeferred(const RankPtr& rank) {
  const int callers_device = std::exchange(CurrentDevice(), rank->device);
  if (!rank->deferred.empty()) ++Global().counters[rank->device].collectives;
  for (const Call& call : std::exchange(rank->deferred, {})) {
    if (EnqueueCall(rank, call) != cudaSuccess) rank->error = ncclUnhandledCudaError;
  }
  CurrentDevice() = callers_device;
  return rank->error;
}

// A non-blocking communicator may answer ncclInProgress, and then nothing is on the stream until a
// poll has reported success. Its first call always does, and later ones do on seeds above 0.
ncclResult_t Submit(const RankPtr& rank) {
  const int64_t seed = Global().settings.seed;
  const bool late = !std::exchange(rank->connected, true) || faults.stall_calls || seed == 1 ||
                    (seed > 1 && Global().random() % 2 == 0);
  if (rank->blocking || !late) return EnqueueDeferred(rank);
  rank->in_progress = true;
  return ncclInProgress;
}

ncclResult_t CheckReady(const RankPtr& rank) {
  if (rank == nullptr) return Unknown();
  if (rank->in_progress) return Refuse(ncclInvalidArgument, "the last call is still in progress");
  if (rank->finalized) return Refuse(ncclInvalidArgument, "the communicator is finalized");
  return rank->error;
}

ncclResult_t CheckCall(const Rank& rank, const Call& call) {
  const Signature& signature = call.signature;
  if (signature.type >= ncclNumTypes || signature.root < 0 || signature.root >= rank.clique->size) {
    return Refuse(ncclInvalidArgument, "no such type or root");
  }
  const bool gathers = signature.kind == Kind::kAllGather;
  const size_t sent = Sends(rank, signature) ? Bytes(signature) : 0;
  const size_t received =
      signature.kind == Kind::kSend ? 0 : Bytes(signature) * (gathers ? rank.clique->size : 1);
  if ((sent > 0 && !Reachable(rank.device, call.send, sent)) ||
      (received > 0 && !Reachable(rank.device, call.receive, received))) {
    return Refuse(ncclInvalidArgument, "a buffer leaves its allocation, or the rank's device");
  }
  const uintptr_t from = Address(call.send);
  const uintptr_t to = Address(call.receive);
  if (sent > 0 && received > 0 && from < to + received && to < from + sent &&
      from != to + (gathers ? rank.index * sent : 0)) {
    return Refuse(ncclInvalidArgument, "the buffers overlap, but not as a call in place requires");
  }
  return ncclSuccess;
}

ncclResult_t Collective(ncclComm_t handle, const Call& call) {
  const std::lock_guard lock(Global().mutex);
  const RankPtr rank = FindRank(handle);
  if (const ncclResult_t error = CheckReady(rank)) return error;
  if (const ncclResult_t error = CheckCall(*rank, call)) return error;
  rank->deferred.push_back(call);
  if (group_depth == 0) return Submit(rank);
  if (rank->deferred.size() == 1) group.push_back(rank);
  return ncclSuccess;
}

void Join(Clique& clique, int size, int index) {
  if (clique.size == 0) clique.size = size;
  for (const auto& [other, device] : clique.devices) {
    if (device == CurrentDevice()) clique.error = Refuse(ncclInvalidUsage, "two ranks share a GPU");
  }
  if (clique.size != size || !clique.devices.emplace(index, CurrentDevice()).second) {
    clique.error = Refuse(ncclInvalidUsage, "ranks differ in their count, or one joined twice");
  }
  NotifyProgress();
}

ncclResult_t Release(ncclComm_t handle, bool abort) {
  const std::lock_guard lock(Global().mutex);
  if (handle == nullptr) return ncclSuccess;
  const RankPtr rank = FindRank(handle);
  if (rank == nullptr) return Unknown();
  if (rank->graph_token.use_count() > 1) {
    Fail("releasing a communicator can hang while a graph that captured it lives");
  }
  if (!abort && rank->in_progress) return CheckReady(rank);
  if (!abort && rank->completed < rank->receives_issued) WaitForDevice(rank->device);
  rank->aborted = true;
  ranks.Remove(handle);
  NotifyProgress();
  return ncclSuccess;
}

bool Stalled(const Rank& rank) {
  const bool stalled = faults.stall_calls && !rank.deferred.empty();
  faults.stalled_polls += stalled;
  return stalled;
}

}  // namespace

NcclFaults& CurrentNcclFaults() { return faults; }

int CountCommunicators() {
  const std::lock_guard lock(Global().mutex);
  return static_cast<int>(std::distance(ranks.begin(), ranks.end()));
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclSuccess) return "ncclSuccess";
  if (result == ncclInProgress) return "ncclInProgress";
  if (result == ncclInvalidArgument) return "ncclInvalidArgument";
  if (result == ncclInvalidUsage) return "ncclInvalidUsage";
  if (result == ncclSystemError) return "ncclSystemError";
  return "ncclUnhandledCudaError";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "see the emulator's message on stderr"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::lock_guard lock(Global().mutex);
  cliques.push_back(std::make_shared<Clique>());
  const size_t number = cliques.size();
  *id = {};
  std::memcpy(id->internal, &number, sizeof number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int index,
                                    ncclConfig_t* config) {
  const std::lock_guard lock(Global().mutex);
  if (!Global().settings.driver) return ncclUnhandledCudaError;
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  if (index < 0 || index >= size || (config != nullptr && config->magic != defaults.magic)) {
    return Refuse(ncclInvalidArgument, "a bad rank, or a config without NCCL_CONFIG_INITIALIZER");
  }
  size_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  if (number - 1 >= cliques.size()) return Refuse(ncclSystemError, "the id is not this process's");
  const bool blocking = config == nullptr || config->blocking != 0;
  const auto rank =
      std::make_shared<Rank>(Rank{cliques[number - 1], index, CurrentDevice(), blocking});
  *comm = ranks.Add(rank);
  Join(*rank->clique, size, index);
  if (!blocking) return ncclInProgress;
  WaitUntil([&] { return rank->clique->Settled(); });
  rank->in_progress = false;
  return rank->error = rank->clique->error;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  std::this_thread::yield();
  const std::lock_guard lock(Global().mutex);
  const RankPtr rank = FindRank(comm);
  if (rank == nullptr) return Unknown();
  if (rank->in_progress && std::exchange(rank->polled, true) && rank->clique->Settled() &&
      !Stalled(*rank)) {
    rank->in_progress = rank->polled = false;
    rank->error = rank->clique->error;
    EnqueueDeferred(rank);
  }
  *state = rank->in_progress ? ncclInProgress : rank->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const std::lock_guard lock(Global().mutex);
  const RankPtr rank = FindRank(comm);
  if (const ncclResult_t error = CheckReady(rank)) return error;
  rank->finalized = true;
  rank->in_progress = !rank->blocking;
  return rank->blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return Release(comm, /*abort=*/false); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  while (faults.block_aborts) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return Release(comm, /*abort=*/true);
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::lock_guard lock(Global().mutex);
  if (group_depth == 0) return Refuse(ncclInvalidUsage, "no group is open");
  if (--group_depth > 0) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  for (const RankPtr& rank : std::exchange(group, {})) {
    if (const ncclResult_t own = Submit(rank)) result = own;
  }
  return result;
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, {{Kind::kBroadcast, count, type, root}, send, receive, stream});
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum || SumFor(type) == nullptr) Fail("this reduction is not emulated");
  return Collective(comm, {{Kind::kAllReduce, count, type}, send, receive, stream});
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, {{Kind::kAllGather, count, type}, send, receive, stream});
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, {{Kind::kSend, count, type, peer}, send, nullptr, stream});
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Collective(comm, {{Kind::kRecv, count, type, peer}, nullptr, receive, stream});
}

}  // extern "C"
}  // namespace longleaf::emulator
