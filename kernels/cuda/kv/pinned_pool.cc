#include "kernels/cuda/kv/pinned_pool.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <thread>

#include "base/status.h"

namespace longleaf::cuda_kv {
namespace {

constexpr int64_t kPieceBytes = int64_t{1} << 30;
constexpr int64_t kBytesForAThread = 64 << 20;
constexpr int64_t kMaxThreads = 16;

// Only a preference, so a system that knows no node, or refuses, loses nothing but speed.
void PreferNodeOf(const CudaDevice& device, std::byte* data, int64_t bytes) {
  constexpr int kMaxNodes = 1024;
  int node = -1;
  if (cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, device.ordinal()) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    return;
  }
  if (node < 0 || node >= kMaxNodes) return;
  std::array<uint64_t, kMaxNodes / 64> nodes = {};
  nodes[node / 64] = uint64_t{1} << node % 64;
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, nodes.data(), kMaxNodes + 1, 0);
}

void Touch(std::byte* data, int64_t bytes) {
  const int64_t step = sysconf(_SC_PAGESIZE);
  const int64_t threads = std::min(CeilDiv(bytes, kBytesForAThread), kMaxThreads);
  const int64_t share = RoundUp(CeilDiv(bytes, threads), step);
  std::vector<std::jthread> touchers;
  for (int64_t first = 0; first < bytes; first += share) {
    touchers.emplace_back([=] {
      for (int64_t at = first; at < std::min(first + share, bytes); at += step) data[at] = {};
    });
  }
}

absl::Status TooLarge(int64_t bytes, std::string_view why) {
  return absl::ResourceExhaustedError(Cat("cannot pin ", bytes >> 20, " MiB for the host tier: ",
                                          why, "; give the host tier less memory"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<PinnedPool>> PinnedPool::Create(CudaDevice& device, int64_t pages,
                                                               int64_t page_bytes) {
  const int64_t bytes = pages * page_bytes;
  const int64_t system_page = sysconf(_SC_PAGESIZE);
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * system_page;
  if (bytes >= installed) return TooLarge(bytes, Cat("the machine has ", installed >> 20, " MiB"));
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return TooLarge(bytes, "the system refused to map them");
  std::unique_ptr<PinnedPool> pool(new PinnedPool(device, static_cast<std::byte*>(data), bytes));

  madvise(data, bytes, MADV_HUGEPAGE);  // Where it fails, small pages do.
  PreferNodeOf(device, pool->data_, bytes);
  Touch(pool->data_, bytes);
  RETURN_IF_ERROR(pool->Register(RoundUp(kPieceBytes, std::lcm(page_bytes, system_page))));
  return pool;
}

absl::Status PinnedPool::Register(int64_t piece_bytes) {
  device_.MakeCurrent();
  for (int64_t first = 0; first < bytes_; first += piece_bytes) {
    std::byte* piece = data_ + first;
    const absl::Status status = CudaStatus(
        cudaHostRegister(piece, std::min(piece_bytes, bytes_ - first), cudaHostRegisterMapped),
        "registering host memory");
    if (!status.ok()) return TooLarge(bytes_, std::string(status.message()));
    registered_.push_back(piece);
    void* mapped = nullptr;
    RETURN_IF_ERROR(
        CudaStatus(cudaHostGetDevicePointer(&mapped, piece, 0), "mapping the host tier"));
    if (mapped != piece) {
      return absl::FailedPreconditionError(
          "this system's GPU cannot use host memory under the host's addresses; run without a "
          "host tier");
    }
  }
  return absl::OkStatus();
}

PinnedPool::~PinnedPool() {
  device_.MakeCurrent();
  for (std::byte* piece : registered_) {
    device_.Check(cudaHostUnregister(piece), "releasing the host tier");
  }
  munmap(data_, bytes_);
}

}  // namespace longleaf::cuda_kv
