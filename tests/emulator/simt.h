// What an emulated kernel calls. A grid runs on the calling thread, one cluster of blocks at a
// time, with a fiber for each of its threads. A warp runs as far as it can before another starts,
// which is what exposes a missing barrier.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>

#include "kernels/cuda/launch_shape.h"

// Plain globals, because the emulator's lock lets one kernel run at a time.
extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

namespace longleaf::emulator {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

// Checks a launch as the runtime would, and queues it. `pointers` are its pointer arguments.
cudaError_t LaunchKernel(const void* kernel, const LaunchShape& shape,
                         std::initializer_list<const void*> pointers, std::function<void()> thread);

// The rest is for kernels to call.

[[noreturn]] void FailInKernel(const char* why);
int LaneId();

// Does a warp-wide instruction for all of `lanes` at once, given each lane's operand.
using WarpInstruction = void (*)(void* const* operands, unsigned lanes);

// Returns once every living lane of `mask` has arrived and the instruction has run.
void JoinWarp(unsigned mask, WarpInstruction instruction, void* operand);

struct Votes {
  int yes = 0;
  int no = 0;
};

// Returns once every living thread of the block has arrived.
Votes JoinBlock(bool vote);

// The block's shared memory, which must have at least `bytes`.
void* SharedMemory(size_t bytes);
uint32_t SharedAddress(const void* pointer);

// cp.async. The source is read and the target poisoned at the start, and the target is written at
// the wait. Null reads as zeros.
void StartCopy(void* shared, const void* global);
void CommitCopyGroup();
void FinishCopyGroups(int keep);

// griddepcontrol.
void AwaitPriorGrid();
void SignalDependents();

}  // namespace longleaf::emulator
