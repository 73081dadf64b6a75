#include <csignal>

#include "tests/emulator/checks/kernels.h"
#include "tests/emulator/checks/support.h"

namespace longleaf::emulator {
namespace {

bool ReversesCorrectly(Bug bug) {
  constexpr int kTiles = 4;
  std::vector<int4> values(kTiles * kTile);
  for (int i = 0; i < kTiles * kTile; ++i) values[i].w = i;
  const DeviceArray in(values), out(values);
  EXPECT_CUDA(ReverseTiles(in.data(), out.data(), kTiles, bug));
  values = out.Read();
  for (int i = 0; i < kTiles * kTile; ++i) {
    if (values[i].w != (i ^ (kTile - 1))) return false;
  }
  return true;
}

TEST(EmulatedKernel, RacesGiveWrongAnswersOnEverySeed) {
  for (const int seed : kSeeds) {
    const ScopedSettings settings({.seed = seed});
    EXPECT_TRUE(ReversesCorrectly(Bug::kNone)) << seed;
    EXPECT_FALSE(ReversesCorrectly(Bug::kNoBarrierAfterLoad)) << seed;
    EXPECT_FALSE(ReversesCorrectly(Bug::kNoBarrierBeforeReuse)) << seed;
    EXPECT_FALSE(ReversesCorrectly(Bug::kNoCopyWait)) << seed;
    EXPECT_FALSE(ReversesCorrectly(Bug::kWrongWaitCount)) << seed;
  }
}

TEST(EmulatedKernelDeathTest, BadAccessesAndDeadlocksStopTheProcess) {
  EXPECT_DEATH(ReversesCorrectly(Bug::kSharedOverrun), "outside the block's shared memory");
  EXPECT_DEATH(ReversesCorrectly(Bug::kMisalignedCopy), "not aligned to 16 bytes");
  EXPECT_DEATH(ReversesCorrectly(Bug::kGlobalOverrun), "out of bounds");
  EXPECT_DEATH(ReversesCorrectly(Bug::kDivergentBarrier), "deadlock");
  EXPECT_EXIT(ReversesCorrectly(Bug::kMisalignedLoad), testing::KilledBySignal(SIGILL), "");
}

TEST(EmulatedKernel, WarpAndBlockIntrinsics) {
  for (const int seed : kSeeds) {
    const ScopedSettings settings({.seed = seed});
    const DeviceArray<WarpResults> device(64);
    EXPECT_CUDA(UseWarpIntrinsics(device.data(), 64));
    const std::vector<WarpResults> results = device.Read();
    for (int t = 0; t < 64; ++t) {
      const WarpResults& r = results[t];
      EXPECT_EQ(r.broadcast, t / 8 * 8 + 3);
      EXPECT_EQ(r.up, t % 16 < 2 ? t : t - 2);
      EXPECT_EQ(r.down, t % 16 >= 14 ? t : t + 2);
      EXPECT_EQ(r.butterfly, t ^ 5);
      EXPECT_EQ(r.half_sum, t / 16 * 256 + 120);
      EXPECT_EQ(r.any, t >= 32);
      EXPECT_EQ(r.all, t < 32);
      EXPECT_EQ(r.block_count, 16);
      EXPECT_EQ(r.block_or, 1);
      EXPECT_EQ(r.block_and, 0);
      EXPECT_EQ(r.ballot, 0xAAAAAAAA);
      EXPECT_EQ(r.match, 0xFU << t % 32 / 4 * 4);
      EXPECT_EQ(r.after_exits, t % 32 < 5 ? 510 : 0);
    }
  }
}

TEST(EmulatedKernel, EveryThreadOfA3dLaunchRunsOnce) {
  for (const int seed : kSeeds) {
    const ScopedSettings settings({.seed = seed});
    const DeviceArray<unsigned long long> sum(1);
    EXPECT_CUDA(SumIndices(sum.data(), {2, 3, 4}, {5, 3, 3}));
    constexpr unsigned long long kThreads = 24 * 45;
    EXPECT_EQ(sum.Read()[0], (kThreads << 32) + kThreads * (kThreads - 1) / 2);
    EXPECT_EQ(SumIndices(sum.data(), 0, 32), cudaErrorInvalidConfiguration);
    EXPECT_EQ(SumIndices(sum.data(), 1, {64, 32}), cudaErrorInvalidConfiguration);
  }
}

TEST(EmulatedKernel, SharedMemoryIsPoisonedAndLimited) {
  const ScopedSettings settings({.capability = 89});
  const DeviceArray<int> word(1);
  EXPECT_CUDA(ReadFreshSmem(word.data(), 48 << 10, /*set_attribute=*/false));
  EXPECT_EQ(word.Read()[0], -1);
  EXPECT_EQ(ReadFreshSmem(word.data(), 49 << 10, /*set_attribute=*/false), cudaErrorInvalidValue);
  EXPECT_CUDA(ReadFreshSmem(word.data(), 49 << 10, /*set_attribute=*/true));
  EXPECT_EQ(ReadFreshSmem(word.data(), 100 << 10, /*set_attribute=*/true), cudaErrorInvalidValue);
  EXPECT_CUDA(ReadFreshSmem(word.data(), 48 << 10, /*set_attribute=*/true));  // Restores the limit.
}

}  // namespace
}  // namespace longleaf::emulator
