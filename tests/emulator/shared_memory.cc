// Addresses in shared memory, and cp.async.
#include <cstring>
#include <span>

#include "tests/emulator/cluster.h"
#include "tests/emulator/memory.h"

namespace longleaf::emulator {

void* SharedMemory(size_t bytes) {
  const Block& block = RunningBlock();
  if (bytes > block.smem_bytes) FailInKernel("Smem<T>() is larger than the launch's shared memory");
  return block.smem;
}

// As on the card, the high bits name the block within its cluster.
uint32_t SharedAddress(const void* pointer) {
  const Block& block = RunningBlock();
  return (block.rank << 24) + kReservedSmem + (Address(pointer) - Address(block.smem));
}

void CheckShared(const void* pointer, size_t bytes, size_t alignment) {
  const Block& block = RunningBlock();
  const size_t offset = Address(pointer) - Address(block.smem);
  if (offset >= block.smem_bytes || offset + bytes > block.smem_bytes) {
    FailInKernel("an address is outside the block's shared memory");
  }
  if ((offset & (alignment - 1)) != 0) {
    FailInKernel(
        ("a shared address is not aligned to " + std::to_string(alignment) + " bytes").c_str());
  }
}

void* InBlock(int rank, const void* shared) {
  const std::vector<Block>& blocks = running_cluster->blocks;
  if (static_cast<size_t>(rank) >= blocks.size()) FailInKernel("the cluster has no such block");
  if (blocks[rank].living == 0) FailInKernel("another block of the cluster has already ended");
  return blocks[rank].smem + (Address(shared) - Address(RunningBlock().smem));
}

void StartCopy(void* shared, const void* global) {
  CheckShared(shared, kChunk, kChunk);
  if (Address(global) % kChunk != 0) FailInKernel("a global address is not aligned to 16 bytes");
  std::memset(shared, kPoison, kChunk);
  AsyncCopy copy = {shared};
  if (global != nullptr) std::memcpy(copy.bytes.data(), global, kChunk);
  running_thread->copies.Add(copy);
}

void CommitCopyGroup() { running_thread->copies.Commit(); }

void FinishCopyGroups(int keep) {
  Groups<AsyncCopy>& copies = running_thread->copies;
  for (const AsyncCopy& copy : std::span(copies.pending()).first(copies.Due(keep))) {
    std::memcpy(copy.shared, copy.bytes.data(), kChunk);
  }
  copies.Retire(keep);
}

}  // namespace longleaf::emulator
