#include "tests/emulator/memory.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <string_view>
#include <vector>

#include "tests/emulator/state.h"
#include "tests/emulator/streams.h"

namespace longleaf::emulator {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kAlignment = 256;
constexpr size_t kPoisonFileBytes = 32 << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

struct Allocation {
  size_t bytes;
  int owner;
  char* pages = nullptr;  // Null for registered memory, which is the caller's.
  size_t page_bytes = 0;
};

auto& allocations = *new std::map<uintptr_t, Allocation>;
int open_device = kHost;
struct sigaction previous_fault_action;

// Includes the address just past the end, which an empty range may have.
const std::pair<const uintptr_t, Allocation>* Find(const void* pointer) {
  auto found = allocations.upper_bound(Address(pointer));
  if (found == allocations.begin()) return nullptr;
  --found;
  return Address(pointer) - found->first <= found->second.bytes ? &*found : nullptr;
}

// Names the cause, then lets the access fault again under the earlier handler.
void ExplainFault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  std::string_view why;
  if (OwnerOf(info->si_addr).value_or(kHost) != kHost) {
    why = "CUDA emulator: device memory was touched by the host or by another device\n";
  } else if (open_device != kHost) {
    why = "CUDA emulator: an access out of bounds while device work ran\n";
  }
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, why.data(), why.size());
  sigaction(SIGSEGV, &previous_fault_action, nullptr);
}

void InstallFaultHandler() {
  struct sigaction action = {};
  action.sa_sigaction = ExplainFault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &previous_fault_action);
}

// Maps one file of poison over and over, copy-on-write, so that only written pages cost memory.
void MapPoison(char* pages, size_t bytes, int access) {
  static const int file = memfd_create("poison", MFD_CLOEXEC);
  static const auto& piece = *new std::vector<unsigned char>(64 << 10, kPoison);
  static size_t filled = 0;
  while (filled < std::min(bytes, kPoisonFileBytes)) {
    const ssize_t written = pwrite(file, piece.data(), piece.size(), static_cast<off_t>(filled));
    if (written <= 0) Fail("cannot fill the poison file");
    filled += written;
  }
  for (size_t offset = 0; offset < bytes; offset += kPoisonFileBytes) {
    if (mmap(pages + offset, std::min(bytes - offset, kPoisonFileBytes), access,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0) == MAP_FAILED) {
      Fail(std::string("mmap: ") + std::strerror(errno));
    }
  }
}

size_t TotalBytes() { return Global().settings.memory_mib << 20; }

size_t FreeBytes() {
  return TotalBytes() -
         std::min<size_t>(TotalBytes(), Global().counters[CurrentDevice()].allocated_bytes);
}

cudaError_t Allocate(void** pointer, size_t bytes, int owner) {
  static std::once_flag once;
  std::call_once(once, InstallFaultHandler);
  if (const cudaError_t error = RefuseDuringCapture("an allocation")) return error;
  if (owner != kHost && bytes > FreeBytes()) return cudaErrorMemoryAllocation;
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  const size_t page_bytes = RoundUp(bytes, kPageBytes);
  char* pages = ReserveAddresses(page_bytes + 2 * kGuardBytes) + kGuardBytes;
  MapPoison(pages, page_bytes,
            owner != kHost && Global().settings.protect ? PROT_NONE : kReadWrite);
  *pointer = pages + page_bytes - RoundUp(bytes, kAlignment);  // Ends at the guard.
  allocations[Address(*pointer)] = {bytes, owner, pages, page_bytes};
  ++Global().counters[CurrentDevice()].allocations;
  if (owner != kHost) Global().counters[owner].allocated_bytes += static_cast<int64_t>(bytes);
  return cudaSuccess;
}

enum class Kind { kDevice, kPinned, kRegistered };

Kind KindOf(const Allocation& allocation) {
  if (allocation.owner != kHost) return Kind::kDevice;
  return allocation.pages != nullptr ? Kind::kPinned : Kind::kRegistered;
}

cudaError_t Release(void* pointer, Kind kind) {
  if (pointer == nullptr) return cudaSuccess;
  if (const cudaError_t error = RefuseDuringCapture("freeing memory")) return error;
  const auto found = allocations.find(Address(pointer));
  if (found == allocations.end() || KindOf(found->second) != kind) {
    return Refuse(cudaErrorInvalidValue, "freeing what the matching call did not allocate");
  }
  const Allocation allocation = found->second;
  SynchroniseDevice(kind == Kind::kDevice ? allocation.owner : CurrentDevice());
  // Its peers too, which NCCL makes of all the GPUs in a process.
  for (int peer = 0; peer < Global().settings.devices; ++peer) WaitForDevice(peer);
  allocations.erase(Address(pointer));
  if (kind == Kind::kDevice) {
    Global().counters[allocation.owner].allocated_bytes -= static_cast<int64_t>(allocation.bytes);
  }
  if (kind != Kind::kRegistered) {
    munmap(allocation.pages - kGuardBytes, allocation.page_bytes + 2 * kGuardBytes);
  }
  return cudaSuccess;
}

cudaError_t Register(void* pointer, size_t bytes) {
  if (const cudaError_t error = RefuseDuringCapture("cudaHostRegister")) return error;
  if (pointer == nullptr || bytes == 0) return cudaErrorInvalidValue;
  const auto next = allocations.lower_bound(Address(pointer));
  if (OwnerOf(pointer) || (next != allocations.end() && next->first < Address(pointer) + bytes)) {
    return Refuse(cudaErrorHostMemoryAlreadyRegistered, "the range is already registered");
  }
  allocations[Address(pointer)] = {bytes, kHost};
  ++Global().counters[CurrentDevice()].allocations;
  return cudaSuccess;
}

}  // namespace

char* ReserveAddresses(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) Fail(std::string("mmap: ") + std::strerror(errno));
  return static_cast<char*>(start);
}

void Protect(void* start, size_t bytes, int access) {
  if (mprotect(start, bytes, access) != 0) Fail(std::string("mprotect: ") + std::strerror(errno));
}

void OpenDevice(int device) {
  if (device == open_device || !Global().settings.protect) return;
  for (const auto& [address, allocation] : allocations) {
    const int owner = allocation.owner;
    if (owner == kHost || (owner != device && owner != open_device)) continue;
    Protect(allocation.pages, allocation.page_bytes, owner == device ? kReadWrite : PROT_NONE);
  }
  open_device = device;
}

std::optional<int> OwnerOf(const void* pointer) {
  const auto* found = Find(pointer);
  if (found == nullptr || Address(pointer) == found->first + found->second.bytes) return {};
  return found->second.owner;
}

bool Reachable(int device, const void* pointer, size_t bytes) {
  const auto* found = Find(pointer);
  return found != nullptr && (found->second.owner == device || found->second.owner == kHost) &&
         bytes <= found->first + found->second.bytes - Address(pointer);
}

// Functions with C linkage are the toolkit's own declarations, whatever the namespace.
extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return RuntimeCall([&] { return Allocate(pointer, bytes, CurrentDevice()); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return RuntimeCall([&] { return Allocate(pointer, bytes, kHost); });
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return cudaHostAlloc(pointer, bytes, cudaHostAllocDefault);
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned /*flags*/) {
  return RuntimeCall([&] { return Register(pointer, bytes); });
}

cudaError_t cudaFree(void* pointer) {
  return RuntimeCall([&] { return Release(pointer, Kind::kDevice); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return RuntimeCall([&] { return Release(pointer, Kind::kPinned); });
}

cudaError_t cudaHostUnregister(void* pointer) {
  return RuntimeCall([&] { return Release(pointer, Kind::kRegistered); });
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* host, unsigned flags) {
  return RuntimeCall([&] {
    if (flags != 0 || OwnerOf(host) != kHost) return cudaErrorInvalidValue;
    *mapped = host;
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return RuntimeCall([&] {
    *free = FreeBytes();
    *total = TotalBytes();
    return cudaSuccess;
  });
}

}  // extern "C"
}  // namespace longleaf::emulator
