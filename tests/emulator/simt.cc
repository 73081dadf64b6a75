#include "tests/emulator/simt.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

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
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kSavedRegisters = 6;
constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kSmemCapacity = 256 << 10;
constexpr size_t kChunk = 16;

struct Copy {
  void* shared;
  const void* global;
  int group;
};

struct Thread {
  void* stack_pointer;
  uint3 index;
  unsigned mask;  // With `instruction`, what it waits for.
  WarpInstruction instruction;
  int committed_groups;
  std::vector<Copy> copies;
  char* stack_top;
};

// Each mask has a bit for each lane.
struct Warp {
  unsigned living;
  unsigned runnable;
  unsigned joined;  // Waiting in a warp-wide instruction.
  void* operands[kLanes];
};

struct Block {
  Thread threads[kMaxThreads];
  Warp warps[kMaxThreads / kLanes];
  std::vector<int> warp_order;
  int first_lane;
  bool descending;
  int current;
  int living;
  Votes arriving;
  Votes released;
  char* smem;
  size_t smem_bytes;
  const std::function<void()>* body;
  void* host_stack_pointer;
};

Block block;

char* MapWithGuards(size_t bytes) {
  char* start = ReserveAddresses(bytes + 2 * kGuardBytes) + kGuardBytes;
  Protect(start, bytes, PROT_READ | PROT_WRITE);
  return start;
}

std::vector<int> SeededOrder(size_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (Global().settings.seed == 1) std::reverse(order.begin(), order.end());
  if (Global().settings.seed > 1) std::shuffle(order.begin(), order.end(), Global().random);
  return order;
}

uint3 Unflatten(unsigned index, dim3 extent) {
  return {index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
}

int RunnableWarp() {
  for (const int warp : block.warp_order) {
    if (block.warps[warp].runnable != 0) return warp;
  }
  FailInKernel("deadlock: threads wait at different barriers or warp-wide instructions");
}

void RunThreadOf(int warp, void** save) {
  const unsigned lanes = std::rotr(block.warps[warp].runnable, block.first_lane);
  const int offset = block.descending ? std::bit_width(lanes) - 1 : std::countr_zero(lanes);
  block.current = warp * kLanes + (offset + block.first_lane) % kLanes;
  Thread& next = block.threads[block.current];
  threadIdx = next.index;
  if (save != &next.stack_pointer) LongleafSwitchStack(save, next.stack_pointer);
}

void Yield() {
  const int warp = block.current / kLanes;
  RunThreadOf(block.warps[warp].runnable != 0 ? warp : RunnableWarp(),
              &block.threads[block.current].stack_pointer);
}

// Runs the instruction that `lane` waits in, if all its lanes are there.
void ReleaseWarp(int warp_index, int lane) {
  Warp& warp = block.warps[warp_index];
  const Thread* threads = &block.threads[warp_index * kLanes];
  const unsigned lanes = threads[lane].mask & warp.living;
  if ((lanes & ~warp.joined) != 0) return;
  for (unsigned rest = lanes; rest != 0; rest &= rest - 1) {
    const Thread& other = threads[std::countr_zero(rest)];
    if (other.mask != threads[lane].mask) return;
    if (other.instruction != threads[lane].instruction) {
      FailInKernel("divergent lanes met in different warp-wide instructions");
    }
  }
  threads[lane].instruction(warp.operands, lanes);
  warp.joined &= ~lanes;
  warp.runnable |= lanes;
}

void ReleaseBlock() {
  if (block.arriving.yes + block.arriving.no < block.living) return;
  block.released = block.arriving;
  block.arriving = {};
  for (const int warp : block.warp_order) block.warps[warp].runnable = block.warps[warp].living;
}

void ThreadMain() {
  (*block.body)();
  const int warp_index = block.current / kLanes;
  Warp& warp = block.warps[warp_index];
  warp.living &= ~(1U << LaneId());
  warp.runnable &= warp.living;
  if (--block.living == 0) {
    LongleafSwitchStack(&block.threads[block.current].stack_pointer, block.host_stack_pointer);
  }
  // The others may have been waiting for this thread alone.
  for (unsigned rest = warp.joined; rest != 0; rest &= (rest - 1) & warp.joined) {
    ReleaseWarp(warp_index, std::countr_zero(rest));
  }
  ReleaseBlock();
  Yield();
}

void ResetThread(int index) {
  Thread& thread = block.threads[index];
  if (thread.stack_top == nullptr) {
    // Staggered, or the tops of all stacks would share a few cache sets.
    thread.stack_top = MapWithGuards(kStackBytes) + kStackBytes - index % 64 * 320;
  }
  void** frame = reinterpret_cast<void**>(thread.stack_top);
  *--frame = nullptr;  // The return address that the ABI's alignment expects.
  *--frame = reinterpret_cast<void*>(&ThreadMain);
  thread.stack_pointer = frame - kSavedRegisters;
  thread.committed_groups = 0;
  thread.copies.clear();
}

void RunBlock(int threads) {
  for (int i = 0; i < threads; ++i) ResetThread(i);
  for (const int index : block.warp_order) {
    Warp& warp = block.warps[index];
    warp.living = warp.runnable = kAllLanes >> std::max(0, (index + 1) * kLanes - threads);
  }
  block.living = threads;
  std::memset(block.smem, kPoison, block.smem_bytes);
  RunThreadOf(block.warp_order.front(), &block.host_stack_pointer);
}

std::string Format(uint3 index) {
  return "(" + std::to_string(index.x) + ", " + std::to_string(index.y) + ", " +
         std::to_string(index.z) + ")";
}

}  // namespace

void RunGrid(const LaunchShape& shape, const std::function<void()>& thread) {
  static char* const smem_end = MapWithGuards(kSmemCapacity) + kSmemCapacity;
  gridDim = shape.grid;
  blockDim = shape.block;
  const int threads = static_cast<int>(blockDim.x * blockDim.y * blockDim.z);
  for (int i = 0; i < threads; ++i) block.threads[i].index = Unflatten(i, blockDim);
  block.body = &thread;
  block.smem_bytes = shape.smem;
  block.smem = smem_end - RoundUp(shape.smem, kChunk);
  block.warp_order = SeededOrder((threads + kLanes - 1) / kLanes);
  const int64_t seed = Global().settings.seed;
  for (const int index : SeededOrder(size_t{gridDim.x} * gridDim.y * gridDim.z)) {
    blockIdx = Unflatten(index, gridDim);
    block.first_lane = seed > 1 ? static_cast<int>(Global().random() % kLanes) : 0;
    block.descending = seed > 1 ? Global().random() % 2 == 1 : seed == 1;
    RunBlock(threads);
  }
}

void FailInKernel(const char* why) {
  Fail("block " + Format(blockIdx) + ", thread " + Format(threadIdx) + ": " + why);
}

int LaneId() { return block.current & (kLanes - 1); }

void JoinWarp(unsigned mask, WarpInstruction instruction, void* operand) {
  const int lane = LaneId();
  if ((mask >> lane & 1) == 0) FailInKernel("a lane is missing from its own mask");
  Thread& thread = block.threads[block.current];
  thread.mask = mask;
  thread.instruction = instruction;
  Warp& warp = block.warps[block.current / kLanes];
  warp.operands[lane] = operand;
  warp.joined |= 1U << lane;
  warp.runnable &= ~(1U << lane);
  if ((mask & warp.runnable) == 0) ReleaseWarp(block.current / kLanes, lane);
  Yield();
}

Votes JoinBlock(bool vote) {
  ++(vote ? block.arriving.yes : block.arriving.no);
  block.warps[block.current / kLanes].runnable &= ~(1U << LaneId());
  ReleaseBlock();
  // Whichever warp came last, the seed's first warp leaves first.
  RunThreadOf(RunnableWarp(), &block.threads[block.current].stack_pointer);
  return block.released;
}

void* SharedMemory(size_t bytes) {
  if (bytes > block.smem_bytes) FailInKernel("Smem<T>() is larger than the launch's shared memory");
  return block.smem;
}

void CheckSharedChunk(const void* pointer) {
  const size_t offset = Address(pointer) - Address(block.smem);
  if (offset >= block.smem_bytes || offset + kChunk > block.smem_bytes) {
    FailInKernel("an address is outside the block's shared memory");
  }
  if (offset % kChunk != 0) FailInKernel("a shared address is not aligned to 16 bytes");
}

void StartCopy(void* shared, const void* global) {
  CheckSharedChunk(shared);
  if (Address(global) % kChunk != 0) FailInKernel("a global address is not aligned to 16 bytes");
  std::memset(shared, kPoison, kChunk);
  Thread& thread = block.threads[block.current];
  thread.copies.push_back({shared, global, thread.committed_groups});
}

void CommitCopyGroup() { ++block.threads[block.current].committed_groups; }

void FinishCopyGroups(int keep) {
  static constexpr char kZeros[kChunk] = {};
  Thread& thread = block.threads[block.current];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed_groups - keep; ++copy) {
    std::memcpy(copy->shared, copy->global != nullptr ? copy->global : kZeros, kChunk);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace longleaf::emulator
