#include "kernels/cuda/kv/pinned_pool.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <numeric>
#include <vector>

#include "base/log.h"
#include "base/status.h"
#include "kernels/cuda/lockstep.h"

namespace longleaf::cuda_kv {
namespace {

constexpr int64_t kBytesForAThread = 16 << 20;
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
                                                               int64_t page_bytes,
                                                               int64_t piece_bytes) {
  const int64_t bytes = pages * page_bytes;
  const int64_t system_page = sysconf(_SC_PAGESIZE);
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * system_page;
  if (bytes >= installed) return TooLarge(bytes, Cat("the machine has ", installed >> 20, " MiB"));
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return TooLarge(bytes, "the system refused to map them");
  std::unique_ptr<PinnedPool> pool(
      new PinnedPool(device, static_cast<std::byte*>(data), bytes, page_bytes,
                     RoundUp(piece_bytes, std::lcm(page_bytes, system_page))));

  madvise(data, bytes, MADV_HUGEPAGE);  // Where it fails, small pages do.
  PreferNodeOf(device, pool->data_, bytes);
  RETURN_IF_ERROR(pool->PinPiece(0));
  void* mapped = nullptr;
  RETURN_IF_ERROR(CudaStatus(cudaHostGetDevicePointer(&mapped, data, 0), "mapping the host tier"));
  if (mapped != data) {
    return absl::FailedPreconditionError(
        "this system's GPU cannot use host memory under the host's addresses; run without a "
        "host tier");
  }
  pool->pinner_ = std::jthread(std::bind_front(&PinnedPool::PinTheRest, pool.get()));
  // Registering takes the driver's locks, which could keep a rank from its side of a collective.
  if (Lockstep::InUse()) {
    pool->pinner_.join();
    RETURN_IF_ERROR(pool->failure_);
  }
  return pool;
}

absl::Status PinnedPool::PinPiece(int64_t first) {
  const int64_t bytes = std::min(piece_bytes_, bytes_ - first);
  Touch(data_ + first, bytes);
  cudaError_t error = cudaSetDevice(device_.ordinal());
  if (error == cudaSuccess) error = cudaHostRegister(data_ + first, bytes, cudaHostRegisterMapped);
  const std::scoped_lock lock(mutex_);
  if (const absl::Status status = CudaStatus(error, "registering host memory"); status.ok()) {
    pinned_bytes_ += bytes;
  } else {
    failure_ = TooLarge(bytes_, std::string(status.message()));
  }
  progress_.notify_all();
  return failure_;
}

void PinnedPool::PinTheRest(const std::stop_token& stop) {
  if (piece_bytes_ >= bytes_) return;
  const auto start = std::chrono::steady_clock::now();
  for (int64_t first = piece_bytes_; first < bytes_; first += piece_bytes_) {
    if (stop.stop_requested()) return;
    if (const absl::Status status = PinPiece(first); !status.ok()) {
      Log(Severity::kError, "this rank will fail once its host tier outgrows what is pinned",
          {{"gpu", device_.ordinal()}, {"pinned_bytes", first}, {"error", status}});
      return;
    }
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  Log(Severity::kInfo, "the host tier is pinned",
      {{"gpu", device_.ordinal()}, {"bytes", bytes_}, {"seconds", taken.count()}});
}

absl::Status PinnedPool::Await(int page) {
  used_ = true;
  const auto pinned = [&] { return page * page_bytes_ < pinned_bytes_; };
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return pinned() || !failure_.ok(); });
  return pinned() ? absl::OkStatus() : failure_;
}

PinnedPool::~PinnedPool() {
  pinner_ = {};
  device_.MakeCurrent();
  for (int64_t first = 0; first < pinned_bytes_; first += piece_bytes_) {
    device_.Check(cudaHostUnregister(data_ + first), "releasing the host tier");
  }
  munmap(data_, bytes_);
}

}  // namespace longleaf::cuda_kv
