// Mbarriers, the cluster's barrier, and what else makes Hopper's warps meet.
#include "tests/emulator/barriers.h"

#include <cstring>

#include "tests/emulator/cluster.h"
#include "tests/emulator/state.h"

namespace longleaf::emulator {
namespace {

constexpr int kMaxCount = (1 << 20) - 1;  // Of arrivals, and of bytes.
constexpr int kRegisterFile = 64 << 10;

struct Mbarrier {
  uint64_t poisoned : 1;
  uint64_t parity : 1;
  uint64_t arrivals : 20;
  uint64_t missing_arrivals : 20;
  int64_t missing_bytes : 22;
};
static_assert(sizeof(Mbarrier) == sizeof(uint64_t));

Mbarrier& StateOf(void* barrier) {
  auto& state = *static_cast<Mbarrier*>(barrier);
  if (state.poisoned) FailInKernel("an mbarrier is not initialised, or was overwritten");
  return state;
}

void AddMissingBytes(Mbarrier& state, int bytes) {
  if (std::abs(state.missing_bytes + int64_t{bytes}) > kMaxCount) {
    FailInKernel("an mbarrier counts more than 2^20 - 1 bytes");
  }
  state.missing_bytes += bytes;
}

// Returns whether that woke a thread.
bool EndPhaseIfComplete(Cluster& cluster, Mbarrier& state) {
  if (state.missing_arrivals > 0 || state.missing_bytes != 0) return false;
  state.parity ^= 1;
  state.missing_arrivals = state.arrivals;
  return cluster.Wake(&state);
}

void Converge() {
  RequireHopper();
  JoinWarp(kAllLanes, [](void* const* /*operands*/, unsigned /*lanes*/) {}, nullptr);
}

}  // namespace

void RequireHopper() {
  if (Global().settings.capability != 90) FailInKernel("this card has no sm_90a instructions");
}

bool ElectLane() {
  Converge();
  return LaneId() == Global().settings.seed % kLanes;
}

void SetRegisters(int count) {
  Converge();
  running_thread->warp->registers = count;
  int total = 0;
  for (const Warp* warp : RunningBlock().warps) total += warp->registers * kLanes;
  if (total > kRegisterFile) FailInKernel("setmaxnreg asks for more registers than there are");
}

void JoinCluster() {
  Cluster& cluster = *running_cluster;
  if (++cluster.arrivals < cluster.living) return cluster.WaitOn(&cluster.arrivals);
  ReleaseCluster();
}

void ReleaseCluster() {
  Cluster& cluster = *running_cluster;
  if (cluster.arrivals < cluster.living) return;
  cluster.arrivals = 0;
  cluster.Wake(&cluster.arrivals);
}

void CheckMbarrier(const uint64_t* barrier) {
  CheckShared(barrier, sizeof *barrier, sizeof *barrier);
}

void CheckInitialised(uint64_t* barrier) { StateOf(barrier); }

void InitMbarrier(uint64_t* barrier, int arrivals) {
  RequireHopper();
  CheckMbarrier(barrier);
  if (arrivals < 1 || arrivals > kMaxCount) FailInKernel("an mbarrier's count is out of range");
  Mbarrier state = {};
  state.arrivals = state.missing_arrivals = arrivals;
  std::memcpy(barrier, &state, sizeof state);
}

void ArriveAtMbarrier(uint64_t* barrier, int rank, int expected_bytes) {
  CheckMbarrier(barrier);
  Mbarrier& state = StateOf(rank == kOwnBlock ? barrier : InBlock(rank, barrier));
  if (state.missing_arrivals == 0) FailInKernel("an mbarrier's phase has too many arrivals");
  AddMissingBytes(state, expected_bytes);
  --state.missing_arrivals;
  // Those who were waiting go first, and spoil whatever this thread has released too soon.
  if (EndPhaseIfComplete(*running_cluster, state)) Defer();
}

void AwaitMbarrier(uint64_t* barrier, unsigned parity) {
  CheckMbarrier(barrier);
  if (parity > 1) FailInKernel("an mbarrier's parity is 0 or 1");
  while (StateOf(barrier).parity == parity) running_cluster->WaitOn(barrier);
}

void CompleteBytes(Cluster& cluster, uint64_t* barrier, int bytes) {
  Mbarrier& state = StateOf(barrier);
  AddMissingBytes(state, -bytes);
  EndPhaseIfComplete(cluster, state);
}

std::string DescribeMbarrier(const void* barrier) {
  const auto& state = *static_cast<const Mbarrier*>(barrier);
  return "whose phase of parity " + std::to_string(state.parity) + " lacks " +
         std::to_string(state.missing_arrivals) + " arrivals and " +
         std::to_string(state.missing_bytes) + " bytes";
}

}  // namespace longleaf::emulator
