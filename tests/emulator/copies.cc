// Copies and fills, each as late as the runtime's documentation allows.
#include <cuda_runtime_api.h>

#include <cstring>

#include "tests/emulator/memory.h"
#include "tests/emulator/state.h"
#include "tests/emulator/streams.h"

namespace longleaf::emulator {
namespace {

struct Copy {
  void* target;
  size_t target_pitch;
  const void* source;
  size_t source_pitch;
  size_t width;
  size_t height;

  void operator()() const {
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(static_cast<char*>(target) + row * target_pitch,
                  static_cast<const char*>(source) + row * source_pitch, width);
    }
  }

  size_t Extent(size_t pitch) const { return (height - 1) * pitch + width; }
};

bool OnDevice(const void* pointer) { return OwnerOf(pointer).value_or(kHost) != kHost; }

cudaMemcpyKind Direction(const Copy& copy) {
  if (OnDevice(copy.source)) {
    return OnDevice(copy.target) ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  }
  return OnDevice(copy.target) ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

bool Fits(const void* pointer, size_t bytes) {
  return pointer != nullptr && (!OwnerOf(pointer) || Reachable(CurrentDevice(), pointer, bytes));
}

void Count(const Copy& copy) {
  Counters& counters = Global().counters[CurrentDevice()];
  const auto bytes = static_cast<int64_t>(copy.width * copy.height);
  ++counters.copies;
  if (Direction(copy) == cudaMemcpyHostToDevice) counters.bytes_to_device += bytes;
  if (Direction(copy) == cudaMemcpyDeviceToHost) counters.bytes_to_host += bytes;
}

cudaError_t EnqueueCopy(const Copy& copy, cudaMemcpyKind kind, cudaStream_t handle) {
  if (copy.width == 0 || copy.height == 0) return cudaSuccess;
  if (copy.width > copy.source_pitch || copy.width > copy.target_pitch) {
    return Refuse(cudaErrorInvalidPitchValue, "a copy is wider than its pitch");
  }
  if (kind != cudaMemcpyDefault && kind != Direction(copy)) {
    return Refuse(cudaErrorInvalidValue, "a copy's direction does not match its pointers");
  }
  if (!Fits(copy.source, copy.Extent(copy.source_pitch)) ||
      !Fits(copy.target, copy.Extent(copy.target_pitch))) {
    return Refuse(cudaErrorInvalidValue, "a copy leaves its allocation, or the current device");
  }
  const Stream* stream = FindStream(handle);
  if (stream != nullptr && stream->capture && !(OwnerOf(copy.source) && OwnerOf(copy.target))) {
    return Invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported,
                      "a captured copy needs pinned host memory");
  }
  Count(copy);
  if (OwnerOf(copy.source)) return Enqueue(handle, copy);
  // A pageable source is staged before the call returns.
  auto staged = std::make_shared<std::vector<char>>(copy.width * copy.height);
  Copy{staged->data(), copy.width, copy.source, copy.source_pitch, copy.width, copy.height}();
  const Copy rest{copy.target, copy.target_pitch, staged->data(),
                  copy.width,  copy.width,        copy.height};
  return Enqueue(handle, [staged, rest] { rest(); });
}

// Even cudaMemcpy may return before the device has the data, unless the source is pinned.
cudaError_t CopyOnDefaultStream(const Copy& copy, cudaMemcpyKind kind) {
  if (const cudaError_t error = RefuseDuringCapture("a blocking copy")) return error;
  const NodePtr earlier = Append(*FindStream(nullptr), {});
  if (const cudaError_t error = EnqueueCopy(copy, kind, nullptr)) return error;
  if (Direction(copy) == cudaMemcpyDeviceToDevice) return cudaSuccess;
  ++Global().counters[CurrentDevice()].synchronisations;
  Wait(OnDevice(copy.target) && !OwnerOf(copy.source) ? earlier : FindStream(nullptr)->tail);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  const Copy copy{target, target_pitch, source, source_pitch, width, height};
  return RuntimeCall([&] { return EnqueueCopy(copy, kind, stream); });
}

cudaError_t cudaMemcpy2D(void* target, size_t target_pitch, const void* source, size_t source_pitch,
                         size_t width, size_t height, cudaMemcpyKind kind) {
  const Copy copy{target, target_pitch, source, source_pitch, width, height};
  return RuntimeCall([&] { return CopyOnDefaultStream(copy, kind); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(target, bytes, source, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpy2D(target, bytes, source, bytes, bytes, 1, kind);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  return RuntimeCall([&] {
    if (bytes == 0) return cudaSuccess;
    if (!Reachable(CurrentDevice(), target, bytes)) {
      return Refuse(cudaErrorInvalidValue, "a fill leaves its allocation, or the current device");
    }
    ++Global().counters[CurrentDevice()].copies;
    return Enqueue(stream, [=] { std::memset(target, value, bytes); });
  });
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, nullptr);
}

}  // extern "C"
}  // namespace longleaf::emulator
