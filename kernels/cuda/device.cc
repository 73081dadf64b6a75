#include "kernels/cuda/device.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "kernels/cuda/cuda_backend.h"

namespace longleaf {
namespace {

constexpr int kOldestCapability = 80;  // The first with bf16 tensor cores and cp.async.
constexpr size_t kStagingAlignment = 256;
// Decoding steps end within this. Longer waits nap, which costs them under a percent.
constexpr absl::Duration kSpinTime = absl::Milliseconds(50);
constexpr absl::Duration kNap = absl::Microseconds(200);

std::string CudaVersion(int version) { return Cat(version / 1000, ".", version % 1000 / 10); }

std::string Mebibytes(size_t bytes) {
  return absl::StrFormat("%.1f MiB", static_cast<double>(bytes) / (1 << 20));
}

absl::Status ExplainMissingGpu(cudaError_t error) {
  int driver = 0;
  RETURN_IF_ERROR(CudaStatus(cudaDriverGetVersion(&driver), "asking for the driver's version"));
  if (driver == 0 || error == cudaErrorStubLibrary) {
    return absl::FailedPreconditionError(
        "no NVIDIA driver was found; install one (in a container, pass --gpus all), or use "
        "--device cpu");
  }
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(
        Cat("the NVIDIA driver supports CUDA ", CudaVersion(driver), " and this binary needs ",
            CudaVersion(CUDART_VERSION), "; update the driver, or use --device cpu"));
  }
  return absl::FailedPreconditionError(
      Cat("the NVIDIA driver offers no GPU (", cudaGetErrorString(error),
          "); check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"));
}

}  // namespace

absl::Status CudaStatus(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Otherwise a library that asks for the last error would take this one for its own.
  static_cast<void>(cudaGetLastError());
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          Cat("CUDA failed ", what, ": ", cudaGetErrorString(error))};
}

absl::StatusOr<int> CountCudaDevices() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess) return ExplainMissingGpu(error);
  if (count == 0) return ExplainMissingGpu(cudaErrorNoDevice);
  return count;
}

absl::StatusOr<std::unique_ptr<CudaDevice>> CudaDevice::Open(int ordinal) {
  ASSIGN_OR_RETURN(const int count, CountCudaDevices());
  if (ordinal < 0 || ordinal >= count) {
    return absl::FailedPreconditionError(
        Cat("GPU ", ordinal, " was asked for, but this process sees only ", count,
            ", numbered from 0; each rank needs its own, so lower --tp or check "
            "CUDA_VISIBLE_DEVICES"));
  }
  cudaDeviceProp properties;
  RETURN_IF_ERROR(CudaStatus(cudaGetDeviceProperties(&properties, ordinal), "describing a GPU"));
  if (10 * properties.major + properties.minor < kOldestCapability) {
    return absl::FailedPreconditionError(
        Cat("GPU ", ordinal, " (", properties.name, ") has compute capability ", properties.major,
            ".", properties.minor, " and Longleaf needs 8.0 or later; choose another with ",
            "CUDA_VISIBLE_DEVICES, or use --device cpu"));
  }
  RETURN_IF_ERROR(CudaStatus(cudaSetDevice(ordinal), Cat("opening GPU ", ordinal)));
  std::unique_ptr<CudaDevice> device(new CudaDevice(ordinal, properties));
  ASSIGN_OR_RETURN(device->stream_, device->CreateStream());
  ASSIGN_OR_RETURN(device->staging_, device->AllocatePinned(kStagingBytes, "staging"));
  return device;
}

CudaDevice::CudaDevice(int ordinal, const cudaDeviceProp& properties)
    : ordinal_(ordinal),
      name_(properties.name),
      capability_(10 * properties.major + properties.minor),
      multiprocessors_(properties.multiProcessorCount),
      smem_limit_(static_cast<int>(properties.sharedMemPerBlockOptin)) {}

CudaDevice::~CudaDevice() {
  // Queued copies may still use the staging.
  if (stream_) Poll(nullptr).IgnoreError();
}

void CudaDevice::MakeCurrent() { Check(cudaSetDevice(ordinal_), "selecting the GPU"); }

cudaStream_t CudaDevice::stream() {
  MakeCurrent();
  return stream_.get();
}

bool CudaDevice::Check(cudaError_t error, std::string_view what) {
  return error == cudaSuccess || Check(CudaStatus(error, what));
}

bool CudaDevice::Check(const absl::Status& status) {
  if (!status.ok() && status_.ok()) status_ = Annotate(status, Cat("GPU ", ordinal_));
  return status.ok();
}

absl::StatusOr<int64_t> CudaDevice::FreeBytes() {
  MakeCurrent();
  size_t free = 0;
  size_t total = 0;
  RETURN_IF_ERROR(CudaStatus(cudaMemGetInfo(&free, &total), "measuring free memory"));
  return static_cast<int64_t>(free);
}

absl::StatusOr<Buffer> CudaDevice::Allocate(int64_t bytes, std::string_view what) {
  MakeCurrent();
  void* memory = nullptr;
  // An empty buffer still gets an address, for empty views to point at.
  const absl::Status status =
      CudaStatus(cudaMalloc(&memory, std::max<int64_t>(bytes, 1)), Cat("allocating ", what));
  if (absl::IsResourceExhausted(status)) {
    size_t free = 0;
    size_t total = 0;
    RETURN_IF_ERROR(CudaStatus(cudaMemGetInfo(&free, &total), "measuring free memory"));
    return absl::ResourceExhaustedError(
        Cat("GPU ", ordinal_, " (", name_, ") has no room for ", what, ": ", Mebibytes(bytes),
            " more are needed and ", Mebibytes(free), " of ", Mebibytes(total),
            " are free; raise --tp, lower --device-kv, or stop what else uses the GPU"));
  }
  RETURN_IF_ERROR(status);
  return Buffer(static_cast<std::byte*>(memory), [this](std::byte* data) {
    MakeCurrent();
    Check(cudaFree(data), "freeing memory");
  });
}

absl::StatusOr<Buffer> CudaDevice::AllocateCounters(int64_t count) {
  const int64_t bytes = count * int64_t{sizeof(unsigned)};
  ASSIGN_OR_RETURN(Buffer counters, Allocate(bytes, "counters"));
  RETURN_IF_ERROR(
      CudaStatus(cudaMemsetAsync(counters.get(), 0, bytes, stream()), "clearing counters"));
  return counters;
}

absl::StatusOr<Buffer> CudaDevice::AllocatePinned(int64_t bytes, std::string_view what) {
  MakeCurrent();
  void* memory = nullptr;
  RETURN_IF_ERROR(
      CudaStatus(cudaHostAlloc(&memory, std::max<int64_t>(bytes, 1), cudaHostAllocMapped),
                 Cat("pinning ", Mebibytes(bytes), " of host memory for ", what)));
  return Buffer(static_cast<std::byte*>(memory), [this](std::byte* data) {
    MakeCurrent();
    Check(cudaFreeHost(data), "freeing pinned memory");
  });
}

absl::StatusOr<CudaStream> CudaDevice::CreateStream() {
  MakeCurrent();
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(
      CudaStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
  return CudaStream(stream);
}

absl::StatusOr<CudaEvent> CudaDevice::CreateEvent() {
  MakeCurrent();
  cudaEvent_t event = nullptr;
  RETURN_IF_ERROR(
      CudaStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event"));
  return CudaEvent(event);
}

absl::Status CudaDevice::AllowSmem(const void* kernel, size_t bytes) {
  MakeCurrent();
  return CudaStatus(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         static_cast<int>(bytes)),
                    Cat("giving a kernel ", bytes, " bytes of shared memory"));
}

std::optional<uint64_t> CudaDevice::Stage(size_t bytes) {
  const bool wraps = staged_end_ % kStagingBytes + bytes > kStagingBytes;
  const uint64_t position = wraps ? RoundUp<uint64_t>(staged_end_, kStagingBytes) : staged_end_;
  if (staged_begin_ == staged_end_) staged_begin_ = position;
  if (position + bytes - staged_begin_ > kStagingBytes && !Retire(nullptr, position).ok()) {
    return std::nullopt;
  }
  staged_end_ = position + RoundUp(bytes, kStagingAlignment);
  return position;
}

void CudaDevice::Upload(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kStagingBytes) {
    const size_t piece = std::min(bytes - done, kStagingBytes);
    const std::optional<uint64_t> position = Stage(piece);
    if (!position) return;
    std::memcpy(Staged(*position), static_cast<const std::byte*>(from) + done, piece);
    Check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, Staged(*position), piece,
                          cudaMemcpyHostToDevice, stream()),
          "copying to the device");
  }
}

void CudaDevice::Download(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kStagingBytes) {
    const size_t piece = std::min(bytes - done, kStagingBytes);
    const std::optional<uint64_t> position = Stage(piece);
    if (!position) return;
    Check(cudaMemcpyAsync(Staged(*position), static_cast<const std::byte*>(from) + done, piece,
                          cudaMemcpyDeviceToHost, stream()),
          "copying from the device");
    downloads_.push_back({static_cast<std::byte*>(to) + done, *position, piece});
  }
}

Ticket CudaDevice::Mark() {
  if (watch_ != nullptr) watch_->BeforeMark();
  const Ticket ticket{++marks_};
  CudaEvent event;
  if (!spare_events_.empty()) {
    event = std::move(spare_events_.back());
    spare_events_.pop_back();
  } else if (absl::StatusOr<CudaEvent> created = CreateEvent(); Check(created.status())) {
    event = *std::move(created);
  }
  if (event) Check(cudaEventRecord(event.get(), stream()), "marking the queue");
  tickets_.push_back({ticket, std::move(event), staged_end_});
  return ticket;
}

absl::Status CudaDevice::Await(Ticket ticket) {
  std::optional<PendingTicket> last;
  for (; !tickets_.empty() && tickets_.front().ticket <= ticket; tickets_.pop_front()) {
    last = std::move(tickets_.front());
  }
  if (!last) return status_;  // A later ticket has been awaited.
  absl::Status status = Retire(last->event.get(), last->staged_end);
  if (last->event) spare_events_.push_back(std::move(last->event));
  return status;
}

absl::Status CudaDevice::Poll(cudaEvent_t event) {
  cudaStream_t queue = stream();
  const absl::Time start = absl::Now();
  while (true) {
    const cudaError_t state = event != nullptr ? cudaEventQuery(event) : cudaStreamQuery(queue);
    if (state != cudaErrorNotReady) Check(state, "running queued work");
    // The watch comes last: a queue also empties when its collectives have been aborted.
    const absl::Duration waited = absl::Now() - start;
    if (watch_ != nullptr) RETURN_IF_ERROR(watch_->KeepWaiting(waited));
    if (state != cudaErrorNotReady) return status_;
    if (waited < kSpinTime) {
      std::this_thread::yield();
    } else {
      absl::SleepFor(kNap);
    }
  }
}

absl::Status CudaDevice::Retire(cudaEvent_t event, uint64_t staged_end) {
  if (absl::Status status = Poll(event); !status.ok()) {
    downloads_.clear();
    return status;
  }
  for (; !downloads_.empty() && downloads_.front().staged_at < staged_end; downloads_.pop_front()) {
    const PendingDownload& download = downloads_.front();
    std::memcpy(download.to, Staged(download.staged_at), download.bytes);
  }
  staged_begin_ = std::max(staged_begin_, staged_end);
  return absl::OkStatus();
}

}  // namespace longleaf
