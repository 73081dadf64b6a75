// The start-up check of Hopper's kernels, on emulated cards that are sound and that are not.
#include "kernels/cuda/self_check.h"

#include <gmock/gmock.h>

#include "kernels/cuda/cuda_backend.h"
#include "tests/emulator/emulator.h"
#include "tests/kernels/backends.h"

namespace longleaf {
namespace {

using emulator::Counters;
using emulator::ReadCounters;
using emulator::ScopedSettings;
using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;

struct Opened {
  std::unique_ptr<Backend> backend;
  std::string log;
  int64_t launches;
};

Opened Open(const BackendOptions& options = {}) {
  const int64_t launches = ReadCounters(0).kernel_launches;
  testing::internal::CaptureStderr();
  std::unique_ptr<Backend> backend = Must(CreateCudaBackend(options));
  return {std::move(backend), testing::internal::GetCapturedStderr(),
          ReadCounters(0).kernel_launches - launches};
}

std::vector<float> MultiplyOnce(std::unique_ptr<Backend> backend) {
  constexpr int kRows = 8;
  constexpr int kWidth = 256;
  Bench bench(std::move(backend));
  std::mt19937 random(1);
  std::vector<float> numbers = RandomNumbers(random, kWidth * kWidth);
  const std::vector<WeightTensor> parts = {HostTensor(numbers, kWidth, kWidth)};
  const Matrix weights = Must(bench.backend().LoadMatrix({.experts = {parts}}));
  const Tensor x =
      bench.NewTensor(DType::kBF16, kRows, kWidth, RandomNumbers(random, kRows * kWidth));
  const Tensor out = bench.NewTensor(DType::kF32, kRows, kWidth);
  bench.backend().Multiply(x, weights, out);
  return bench.Read(out);
}

TEST(SelfCheckTest, ASoundCardKeepsHoppersKernels) {
  for (const auto& [seed, multiprocessors] : {std::pair{0, 132}, {1, 2}, {2, 24}}) {
    const ScopedSettings settings({.seed = seed, .multiprocessors = multiprocessors});
    const Opened opened = Open({.exact = seed != 1});
    EXPECT_THAT(opened.backend->info().name, EndsWith("Hopper kernels"));
    EXPECT_EQ(opened.log, "");
  }
}

TEST(SelfCheckTest, OtherBitsBringAWarningAndThePortableKernels) {
  const std::vector<float> wanted = MultiplyOnce(Open().backend);
  const ScopedSettings settings({.multiprocessors = 132, .faulty_wgmma = true});
  Opened opened = Open();
  EXPECT_THAT(opened.log,
              AllOf(HasSubstr("failed their check"), HasSubstr("the matmul of 5 rows"),
                    HasSubstr("the matmul of 40 rows"), HasSubstr("the matmul of 80 rows"),
                    HasSubstr("the tile of 128 x 192"), HasSubstr("widened weights"),
                    HasSubstr("FP8"), HasSubstr("int4"), HasSubstr("E2M1"),
                    HasSubstr("heads of 64"), HasSubstr("heads of 128"), HasSubstr("sink logits")));
  EXPECT_THAT(opened.backend->info().name, EndsWith("portable kernels"));
  EXPECT_EQ(MultiplyOnce(std::move(opened.backend)), wanted);
  EXPECT_NE(MultiplyOnce(Open({.cuda_kernels = CudaKernels::kHopper}).backend), wanted);
}

TEST(SelfCheckTest, ARefusedLaunchBringsThePortableKernelsToo) {
  const std::vector<float> wanted = MultiplyOnce(Open().backend);
  const ScopedSettings settings({.max_cluster = 1});
  Opened opened = Open();
  EXPECT_THAT(opened.log, AllOf(HasSubstr("failed their check"), HasSubstr("InvalidClusterSize")));
  EXPECT_THAT(opened.backend->info().name, EndsWith("portable kernels"));
  EXPECT_EQ(MultiplyOnce(std::move(opened.backend)), wanted);
}

TEST(SelfCheckTest, AChoiceByHandOrAnotherCardRunsNoCheck) {
  const ScopedSettings settings({.faulty_wgmma = true});
  const Opened hopper = Open({.cuda_kernels = CudaKernels::kHopper});
  const Opened portable = Open({.cuda_kernels = CudaKernels::kPortable});
  EXPECT_THAT(hopper.backend->info().name, EndsWith("Hopper kernels"));
  EXPECT_THAT(portable.backend->info().name, EndsWith("portable kernels"));
  EXPECT_EQ(hopper.backend->info().kernel_path, portable.backend->info().kernel_path);
  const ScopedSettings ampere({.capability = 80});
  EXPECT_EQ(hopper.launches + portable.launches + Open().launches, 0);
}

// Its time on a card goes to these calls: the kernels themselves take microseconds.
TEST(SelfCheckTest, MakesFewCallsAndLeavesNothingBehind) {
  const ScopedSettings settings({.multiprocessors = 132});
  const std::unique_ptr<CudaDevice> device = Must(CudaDevice::Open(0));
  const Counters before = ReadCounters(0);
  EXPECT_EQ(UseHopperKernelsIfTheyPass(*device), absl::OkStatus());
  const Counters after = ReadCounters(0);
  EXPECT_TRUE(device->hopper());
  EXPECT_EQ(device->watch(), nullptr);
  EXPECT_EQ(after.allocated_bytes, before.allocated_bytes);
  EXPECT_LE(after.allocations - before.allocations, 120);
  EXPECT_LE(after.kernel_launches - before.kernel_launches, 85);
  EXPECT_LE(after.copies - before.copies, 250);
  EXPECT_LE(after.bytes_to_device - before.bytes_to_device, 8 << 20);
}

TEST(SelfCheckTest, ALongWaitSaysHowToDoWithoutIt) {
  const std::unique_ptr<CudaDevice> device = Must(CudaDevice::Open(0));
  testing::internal::CaptureStderr();
  EXPECT_EQ(UseHopperKernelsIfTheyPass(*device, absl::ZeroDuration()), absl::OkStatus());
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("--cuda-kernels portable"));
}

}  // namespace
}  // namespace longleaf
