#include <functional>

#include "tests/emulator/checks/kernels.h"
#include "tests/emulator/checks/support.h"

namespace longleaf::emulator {
namespace {

int FillThenCompute(int seed, bool wait) {
  const ScopedSettings settings({.seed = seed});
  const DeviceArray<int> in({5, 5}), out(1);
  const TestStream copy, compute;
  EXPECT_CUDA(cudaMemsetAsync(in.data(), 0, sizeof(int), copy.handle));
  if (wait) compute.WaitFor(copy);
  EXPECT_CUDA(Add(in.data(), out.data(), 1, compute.handle));
  EXPECT_CUDA(cudaStreamSynchronize(compute.handle));
  return out.Read()[0];
}

int ComputeThenOverwrite(int seed, bool wait) {
  const ScopedSettings settings({.seed = seed});
  const DeviceArray<int> in({5, 5}), out(1);
  const TestStream copy, compute;
  EXPECT_CUDA(Add(in.data(), out.data(), 1, compute.handle));
  if (wait) copy.WaitFor(compute);
  EXPECT_CUDA(cudaMemsetAsync(in.data(), 0, sizeof(int), copy.handle));
  EXPECT_CUDA(cudaStreamSynchronize(compute.handle));
  return out.Read()[0];
}

TEST(EmulatedStreams, SeedsZeroAndOneCatchAMissingWaitInEitherDirection) {
  for (const int seed : kSeeds) {
    EXPECT_EQ(FillThenCompute(seed, /*wait=*/true), 1);
    EXPECT_EQ(ComputeThenOverwrite(seed, /*wait=*/true), 6);
  }
  EXPECT_EQ(FillThenCompute(0, /*wait=*/false), 6);
  EXPECT_EQ(ComputeThenOverwrite(1, /*wait=*/false), 1);
}

TEST(EmulatedStreams, PinnedSourcesAreReadLateAndPollingMakesProgress) {
  const DeviceArray<int> device(2);
  const TestStream stream;
  int pageable = 1;
  int* pinned = nullptr;
  EXPECT_CUDA(cudaMallocHost(&pinned, sizeof(int)));
  *pinned = 1;
  EXPECT_CUDA(cudaMemcpyAsync(device.data(), &pageable, 4, cudaMemcpyDefault, stream.handle));
  EXPECT_CUDA(cudaMemcpyAsync(device.data() + 1, pinned, 4, cudaMemcpyDefault, stream.handle));
  pageable = *pinned = 2;
  EXPECT_EQ(cudaStreamQuery(stream.handle), cudaErrorNotReady);
  EXPECT_CUDA(cudaStreamQuery(stream.handle));
  EXPECT_EQ(device.Read(), (std::vector{1, 2}));
  EXPECT_CUDA(cudaFreeHost(pinned));
}

TEST(EmulatedMemory, CopiesRectanglesAndRefusesOverruns) {
  const DeviceArray<int> from({1, 2, 3, 4, 5, 6}), to(4);
  EXPECT_CUDA(cudaMemcpy2DAsync(to.data(), 8, from.data() + 1, 12, 8, 2, cudaMemcpyDeviceToDevice));
  EXPECT_EQ(to.Read(), (std::vector{2, 3, 5, 6}));
  EXPECT_EQ(cudaMemcpy(to.data(), from.data(), 20, cudaMemcpyDefault), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpy(to.data(), from.data(), 4, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
}

TEST(EmulatedMemory, KernelsReachRegisteredMemory) {
  int host = 4;
  EXPECT_CUDA(cudaHostRegister(&host, sizeof host, cudaHostRegisterMapped));
  EXPECT_EQ(cudaHostRegister(&host, sizeof host, 0), cudaErrorHostMemoryAlreadyRegistered);
  int* mapped = nullptr;
  EXPECT_CUDA(cudaHostGetDevicePointer(&mapped, &host, 0));
  EXPECT_CUDA(Add(mapped, mapped, 1, nullptr));
  EXPECT_CUDA(cudaHostUnregister(&host));
  EXPECT_EQ(host, 5);
}

TEST(EmulatedMemory, HugeAllocationsArePoisonedAndCounted) {
  const ScopedSettings settings({.memory_mib = 80 << 10});
  constexpr size_t kBytes = size_t{64} << 30;
  char* pool = nullptr;
  ASSERT_EQ(cudaMalloc(&pool, kBytes), cudaSuccess);
  int word = 0;
  EXPECT_CUDA(cudaMemcpy(&word, pool + kBytes - 4, 4, cudaMemcpyDeviceToHost));
  EXPECT_EQ(word, -1);
  size_t free = 0, total = 0;
  EXPECT_CUDA(cudaMemGetInfo(&free, &total));
  EXPECT_EQ(total - free, kBytes);
  char* more = nullptr;
  EXPECT_EQ(cudaMalloc(&more, free + 1), cudaErrorMemoryAllocation);
  EXPECT_CUDA(cudaFree(pool));
  EXPECT_EQ(ReadCounters(0).allocated_bytes, 0);
}

TEST(EmulatedMemoryDeathTest, EachSideKeepsToItsOwnMemory) {
  const DeviceArray<int> device({3, 4});
  EXPECT_EQ(device.Read()[0], 3);
  EXPECT_DEATH(std::exit(*device.data()), "touched by the host");
  int host = 0;
  EXPECT_DEATH(Add(&host, device.data(), 1, nullptr), "cannot reach");
  EXPECT_CUDA(cudaSetDevice(1));
  EXPECT_DEATH(Add(device.data(), device.data(), 1, nullptr), "cannot reach");
  EXPECT_CUDA(cudaSetDevice(0));
}

TEST(EmulatedDevices, FollowTheSettings) {
  const ScopedSettings settings({.devices = 2, .capability = 86});
  cudaDeviceProp properties;
  EXPECT_CUDA(cudaGetDeviceProperties(&properties, 1));
  EXPECT_EQ(properties.minor, 6);
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  const ScopedSettings driverless({.driver = false});
  int count = 0;
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorInsufficientDriver);
}

TEST(EmulatedGraphs, ReplayForkedStreams) {
  for (const int seed : kSeeds) {
    const ScopedSettings settings({.seed = seed});
    const DeviceArray<int> x(2);
    const TestStream main, side;
    main.BeginCapture();
    EXPECT_CUDA(Add(x.data(), x.data() + 1, 1, main.handle));
    side.WaitFor(main);
    EXPECT_CUDA(Add(x.data() + 1, x.data() + 1, 10, side.handle));
    main.WaitFor(side);
    EXPECT_CUDA(Add(x.data() + 1, x.data(), 100, main.handle));
    cudaGraphExec_t graph = main.Instantiate();
    const Counters before = ReadCounters(0);
    for (int i = 0; i < 3; ++i) EXPECT_CUDA(cudaGraphLaunch(graph, main.handle));
    EXPECT_CUDA(cudaGraphExecDestroy(graph));
    EXPECT_CUDA(cudaStreamSynchronize(main.handle));
    const Counters after = ReadCounters(0);
    EXPECT_EQ(after.graph_launches, before.graph_launches + 3);
    EXPECT_EQ(after.kernel_launches, before.kernel_launches);
    EXPECT_EQ(after.synchronisations, before.synchronisations + 1);
    EXPECT_EQ(x.Read(), (std::vector{333, 233}));
  }
}

TEST(EmulatedGraphs, RefuseWhatCaptureForbids) {
  const DeviceArray<int> x(1);
  const TestStream main, side;
  void* memory = nullptr;
  cudaGraph_t graph = nullptr;
  const std::function<cudaError_t()> forbidden[] = {
      [&] { return cudaStreamSynchronize(main.handle); },
      [&] { return cudaStreamQuery(main.handle); },
      [&] { return cudaDeviceSynchronize(); },
      [&] { return cudaMalloc(&memory, 4); },
      [&] { return cudaMallocHost(&memory, 4); },
      [&] { return cudaFree(x.data()); }};
  for (const auto& call : forbidden) {
    main.BeginCapture();
    EXPECT_EQ(call(), cudaErrorStreamCaptureUnsupported);
    EXPECT_EQ(cudaStreamEndCapture(main.handle, &graph), cudaErrorStreamCaptureInvalidated);
  }
  main.BeginCapture();
  side.WaitFor(main);
  EXPECT_CUDA(Add(x.data(), x.data(), 1, side.handle));
  EXPECT_EQ(cudaStreamEndCapture(main.handle, &graph), cudaErrorStreamCaptureUnjoined);
}

}  // namespace
}  // namespace longleaf::emulator
