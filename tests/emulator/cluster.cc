#include "tests/emulator/cluster.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "tests/emulator/barriers.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/state.h"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

// Saves the callee-saved registers on this stack, and resumes another. swapcontext would also make
// a system call, which costs far more than the switch.
extern "C" void LongleafSwitchStack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl LongleafSwitchStack
  .hidden LongleafSwitchStack
  .type LongleafSwitchStack, @function
LongleafSwitchStack:
  .irp reg, rbp, rbx, r12, r13, r14, r15
  push %\reg
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp reg, r15, r14, r13, r12, rbx, rbp
  pop %\reg
  .endr
  ret
  .popsection
)");

namespace longleaf::emulator {

Thread* running_thread = nullptr;
Cluster* running_cluster = nullptr;

namespace {

constexpr int kSavedRegisters = 6;
constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kSmemCapacity = 256 << 10;
constexpr size_t kSmemAlignment = 1024;

void* host_stack_pointer;
auto& spare_warps = *new std::vector<Warp*>;
auto& spare_smem_ends = *new std::vector<char*>;

// Returns the end.
char* MapWithGuards(size_t bytes) {
  char* start = ReserveAddresses(bytes + 2 * kGuardBytes) + kGuardBytes;
  Protect(start, bytes, PROT_READ | PROT_WRITE);
  return start + bytes;
}

Warp* NewWarp() {
  static int stacks = 0;
  auto* warp = new Warp();
  for (int lane = 0; lane < kLanes; ++lane) {
    Thread& thread = warp->threads[lane];
    thread.warp = warp;
    thread.lane = lane;
    // Staggered, or the tops of all stacks would share a few cache sets.
    thread.stack_top = MapWithGuards(kStackBytes) - stacks++ % 64 * 320;
  }
  return warp;
}

template <class T, class Make>
T* TakeSpare(std::vector<T*>& spares, Make make) {
  if (spares.empty()) return make();
  T* spare = spares.back();
  spares.pop_back();
  return spare;
}

char* SmemEnd(const Block& block) { return block.smem + RoundUp(block.smem_bytes, kSmemAlignment); }

int ThreadCount(dim3 block) { return static_cast<int>(block.x * block.y * block.z); }

uint3 Unflatten(unsigned index, dim3 extent) {
  return {index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
}

std::string Format(uint3 index) {
  return "(" + std::to_string(index.x) + ", " + std::to_string(index.y) + ", " +
         std::to_string(index.z) + ")";
}

// Asynchronous work ends as late as it can: only when it is all that threads are waiting for.
Warp* NextWarp() {
  do {
    for (Warp* warp : running_cluster->order) {
      if (warp->runnable != 0) return warp;
    }
    for (Warp* warp : running_cluster->order) {
      warp->runnable = std::exchange(warp->deferred, 0);
      if (warp->runnable != 0) return warp;
    }
  } while (LandAwaitedLoad());
  return nullptr;
}

void RunThreadOf(Warp& warp, void** save) {
  const Cluster& cluster = *running_cluster;
  const unsigned lanes = std::rotr(warp.runnable, cluster.first_lane);
  const int offset = cluster.descending ? std::bit_width(lanes) - 1 : std::countr_zero(lanes);
  Thread& next = warp.threads[(offset + cluster.first_lane) & (kLanes - 1)];
  running_thread = &next;
  threadIdx = next.index;
  if (save != &next.stack_pointer) LongleafSwitchStack(save, next.stack_pointer);
}

void RunNextWarp(void** save) {
  if (Warp* warp = NextWarp()) {
    blockIdx = warp->block->index;
    RunThreadOf(*warp, save);
  } else if (save != &host_stack_pointer) {
    LongleafSwitchStack(save, host_stack_pointer);
  }
}

void Yield() {
  Thread& thread = *running_thread;
  thread.warp->runnable != 0 ? RunThreadOf(*thread.warp, &thread.stack_pointer)
                             : RunNextWarp(&thread.stack_pointer);
}

// Returns the thread's bit.
unsigned StopRunning() {
  const unsigned bit = 1U << running_thread->lane;
  running_thread->warp->runnable &= ~bit;
  return bit;
}

// Runs the instruction that `lane` waits in, if all its lanes are there.
void ReleaseWarp(Warp& warp, int lane) {
  const Thread& thread = warp.threads[lane];
  const unsigned lanes = thread.mask & warp.living;
  if ((lanes & ~warp.joined) != 0) return;
  for (unsigned rest = lanes; rest != 0; rest &= rest - 1) {
    const Thread& other = warp.threads[std::countr_zero(rest)];
    if (other.mask != thread.mask) return;
    if (other.instruction != thread.instruction) {
      FailInKernel("divergent lanes met in different warp-wide instructions");
    }
  }
  thread.instruction(warp.operands, lanes);
  warp.joined &= ~lanes;
  warp.runnable |= lanes;
}

void ReleaseBlock(Block& block) {
  if (block.arriving.yes + block.arriving.no < block.living) return;
  block.released = std::exchange(block.arriving, {});
  for (Warp* warp : block.warps) warp->runnable = warp->living;
}

void CheckEndedBlock(const Block& block) {
  // The alignment leaves some bytes before the guard page.
  if (std::any_of(block.smem + block.smem_bytes, SmemEnd(block),
                  [](unsigned char byte) { return byte != kPoison; })) {
    FailInKernel("a write went outside the block's shared memory");
  }
  for (const BoxCopy& load : running_cluster->loads) {
    if (load.shared >= block.smem && load.shared < SmemEnd(block)) {
      FailInKernel("the block ended while a copy to its shared memory was in flight");
    }
  }
  for (size_t i = 0; i < block.warps.size(); ++i) {
    if (block.warps[i]->wgmma_digest != block.warps[i - i % kWarpgroupWarps]->wgmma_digest ||
        (block.warps[i]->wgmma_digest != 0 && (i | (kWarpgroupWarps - 1)) >= block.warps.size())) {
      FailInKernel("the four warps of a warpgroup did not run the same wgmma instructions");
    }
  }
}

void ThreadMain() {
  running_cluster->kernel.body();
  const Thread& thread = *running_thread;
  if (!thread.stores.pending().empty() || !thread.wgmmas.pending().empty()) {
    FailInKernel("the thread ended without waiting for its TMA stores or its wgmma");
  }
  Warp& warp = *thread.warp;
  warp.living &= ~StopRunning();
  --running_cluster->living;
  if (--warp.block->living == 0) CheckEndedBlock(*warp.block);
  // The others may have been waiting for this thread alone.
  for (unsigned rest = warp.joined; rest != 0; rest &= (rest - 1) & warp.joined) {
    ReleaseWarp(warp, std::countr_zero(rest));
  }
  ReleaseBlock(*warp.block);
  if (running_cluster->arrivals > 0) ReleaseCluster();
  Yield();
}

void ResetWarp(Warp& warp, int threads) {
  warp.living = warp.runnable = kAllLanes >> (kLanes - threads);
  warp.registers = 0;
  warp.wgmma_digest = 0;
  for (int lane = 0; lane < threads; ++lane) {
    Thread& thread = warp.threads[lane];
    void** frame = reinterpret_cast<void**>(thread.stack_top);
    *--frame = nullptr;  // The return address that the ABI's alignment expects.
    *--frame = reinterpret_cast<void*>(&ThreadMain);
    thread.stack_pointer = frame - kSavedRegisters;
    thread.wgmma_fenced = false;
    thread.copies.Clear();
    thread.stores.Clear();
    thread.wgmmas.Clear();
  }
}

std::string Describe(const Cluster& cluster, const Waiter& waiter) {
  const Block& block = *waiter.warp->block;
  const std::string who = "\n  block " + Format(block.index) + ", thread " +
                          Format(waiter.warp->threads[std::countr_zero(waiter.lanes)].index);
  if (waiter.object == &cluster.arrivals) return who + " waits for the cluster";
  const size_t offset = Address(waiter.object) - Address(block.smem);
  return who + " waits at the mbarrier at byte " + std::to_string(offset) + ", " +
         DescribeMbarrier(waiter.object);
}

}  // namespace

Cluster::Cluster(Kernel& launched) : kernel(launched), blocks(launched.shape.cluster) {
  const LaunchShape& shape = kernel.shape;
  const int threads = ThreadCount(shape.block);
  for (const int rank : SeededOrder(blocks.size())) {
    Block& block = blocks[rank];
    block.rank = rank;
    block.smem_bytes = shape.smem;
    block.smem = TakeSpare(spare_smem_ends, [] { return MapWithGuards(kSmemCapacity); }) -
                 RoundUp(shape.smem, kSmemAlignment);
    for (int first = 0; first < threads; first += kLanes) {
      Warp& warp = *block.warps.emplace_back(TakeSpare(spare_warps, NewWarp));
      warp.block = &block;
      warp.index = first / kLanes;
      for (Thread& thread : warp.threads)
        thread.index = Unflatten(first + thread.lane, shape.block);
    }
    for (const int warp : SeededOrder(block.warps.size())) order.push_back(block.warps[warp]);
  }
}

Cluster::~Cluster() {
  for (const Block& block : blocks) {
    spare_warps.insert(spare_warps.end(), block.warps.rbegin(), block.warps.rend());
    spare_smem_ends.push_back(SmemEnd(block));
  }
}

void Cluster::Reset(unsigned index) {
  const int64_t seed = Global().settings.seed;
  first_lane = seed > 1 ? static_cast<int>(Global().random() % kLanes) : 0;
  descending = seed > 1 ? Global().random() % 2 == 1 : seed == 1;
  for (Block& block : blocks) {
    block.index = Unflatten(index * kernel.shape.cluster + block.rank, kernel.shape.grid);
    block.living = ThreadCount(kernel.shape.block);
    block.signalled = false;
    living += block.living;
    for (int first = 0; first < block.living; first += kLanes) {
      ResetWarp(*block.warps[first / kLanes], std::min(kLanes, block.living - first));
    }
    std::memset(block.smem, kPoison, SmemEnd(block) - block.smem);
  }
}

bool Cluster::Run() {
  gridDim = kernel.shape.grid;
  blockDim = kernel.shape.block;
  running_cluster = this;
  RunNextWarp(&host_stack_pointer);
  running_cluster = nullptr;
  running_thread = nullptr;
  return living == 0;
}

void Cluster::FailAsDeadlocked() const {
  std::string why = "deadlock in block " + Format(blockIdx) +
                    ": threads wait at different barriers or warp-wide instructions";
  for (const Waiter& waiter : waiters) why += Describe(*this, waiter);
  Fail(why);
}

void Cluster::WaitOn(const void* object) {
  Warp* warp = running_thread->warp;
  if (waiters.empty() || waiters.back().object != object || waiters.back().warp != warp) {
    waiters.push_back({object, warp, 0});
  }
  waiters.back().lanes |= StopRunning();
  Yield();
}

bool Cluster::Wake(const void* object) {
  for (const Waiter& waiter : waiters) {
    if (waiter.object == object) waiter.warp->runnable |= waiter.lanes;
  }
  return std::erase_if(waiters, [&](const Waiter& waiter) { return waiter.object == object; }) > 0;
}

bool Cluster::IsAwaited(const void* object) const {
  return std::ranges::find(waiters, object, &Waiter::object) != waiters.end();
}

void Defer() {
  running_thread->warp->deferred |= StopRunning();
  Yield();
}

std::vector<int> SeededOrder(size_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (Global().settings.seed == 1) std::reverse(order.begin(), order.end());
  if (Global().settings.seed > 1) std::shuffle(order.begin(), order.end(), Global().random);
  return order;
}

void FailInKernel(const char* why) {
  Fail("block " + Format(blockIdx) + ", thread " + Format(threadIdx) + ": " + why);
}

int LaneId() { return running_thread->lane; }

void JoinWarp(unsigned mask, WarpInstruction instruction, void* operand) {
  Thread& thread = *running_thread;
  if ((mask >> thread.lane & 1) == 0) FailInKernel("a lane is missing from its own mask");
  thread.mask = mask;
  thread.instruction = instruction;
  Warp& warp = *thread.warp;
  warp.operands[thread.lane] = operand;
  warp.joined |= StopRunning();
  if ((mask & warp.runnable) == 0) ReleaseWarp(warp, thread.lane);
  Yield();
}

Votes JoinBlock(bool vote) {
  Block& block = RunningBlock();
  ++(vote ? block.arriving.yes : block.arriving.no);
  StopRunning();
  ReleaseBlock(block);
  // Whichever warp came last, the seed's first warp leaves first.
  RunNextWarp(&running_thread->stack_pointer);
  return block.released;
}

}  // namespace longleaf::emulator
