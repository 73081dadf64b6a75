#pragma once

#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <vector>

#include "tests/emulator/emulator.h"

#define EXPECT_CUDA(call) EXPECT_EQ(call, cudaSuccess)

namespace longleaf::emulator {

inline constexpr int kSeeds[] = {0, 1, 2, 3};

// An array on the current device.
template <typename T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values) : size_(values.size()) {
    EXPECT_CUDA(cudaMalloc(&data_, size_ * sizeof(T)));
    EXPECT_CUDA(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
    EXPECT_CUDA(cudaDeviceSynchronize());
  }
  explicit DeviceArray(size_t size) : DeviceArray(std::vector<T>(size)) {}
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { EXPECT_CUDA(cudaFree(data_)); }

  T* data() const { return data_; }

  // Waits for the default stream only.
  std::vector<T> Read() const {
    std::vector<T> values(size_);
    EXPECT_CUDA(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  T* data_ = nullptr;
  size_t size_;
};

// A non-blocking stream.
struct TestStream {
  TestStream() { EXPECT_CUDA(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  TestStream(const TestStream&) = delete;
  TestStream& operator=(const TestStream&) = delete;
  ~TestStream() { EXPECT_CUDA(cudaStreamDestroy(handle)); }

  void WaitFor(const TestStream& other) const {
    cudaEvent_t event = nullptr;
    EXPECT_CUDA(cudaEventCreate(&event));
    EXPECT_CUDA(cudaEventRecord(event, other.handle));
    EXPECT_CUDA(cudaStreamWaitEvent(handle, event));
    EXPECT_CUDA(cudaEventDestroy(event));
  }

  void BeginCapture() const {
    EXPECT_CUDA(cudaStreamBeginCapture(handle, cudaStreamCaptureModeThreadLocal));
  }

  cudaGraphExec_t Instantiate() const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    EXPECT_CUDA(cudaStreamEndCapture(handle, &graph));
    EXPECT_CUDA(cudaGraphInstantiate(&executable, graph));
    EXPECT_CUDA(cudaGraphDestroy(graph));
    return executable;
  }

  cudaStream_t handle = nullptr;
};

}  // namespace longleaf::emulator
