#include <gmock/gmock.h>

#include <array>
#include <numeric>
#include <random>

#include "kernels/cuda/tensor_map.h"
#include "tests/emulator/checks/hopper_kernels.h"
#include "tests/emulator/checks/support.h"

namespace longleaf::emulator {
namespace {

using enum PipelineBug;
using testing::Each;
using testing::ElementsAre;

// Exponents are spread, so that the order of a sum shows in its bits.
std::vector<uint16_t> RandomBf16(size_t count) {
  std::mt19937 random(count);
  std::vector<uint16_t> values(count);
  for (uint16_t& value : values) value = (random() & 0x87FF) + 0x3800;
  return values;
}

bool MatchesMma(PipelineBug bug) {
  const DeviceArray a(RandomBf16(Matmul::kRows * Matmul::kDepth));
  const DeviceArray b(RandomBf16(Matmul::kColumns * Matmul::kDepth));
  const DeviceArray<float> got(Matmul::kRows * Matmul::kColumns), wanted(got.Read());
  EXPECT_CUDA(MultiplyByWgmma({a.data(), b.data(), got.data()}, bug));
  EXPECT_CUDA(MultiplyByMma({a.data(), b.data(), wanted.data()}));
  return got.Read() == wanted.Read();
}

TEST(EmulatedHopper, WgmmaHasTheBitsOfMmaUnlessItIsFaulty) {
  for (const int seed : kSeeds) {
    const ScopedSettings settings({.seed = seed});
    EXPECT_TRUE(MatchesMma(kNone)) << seed;
  }
  const ScopedSettings settings({.faulty_wgmma = true});
  EXPECT_FALSE(MatchesMma(kNone));
}

TEST(EmulatedHopper, MissingWaitsAndWrongLayoutsGiveWrongAnswersOnEverySeed) {
  for (const int seed : kSeeds) {
    const ScopedSettings settings({.seed = seed});
    for (const PipelineBug bug :
         {kNoWaitForSums, kStageReleasedEarly, kNoWaitForStore, kWrongDescriptorStep,
          kWrongDescriptorStride, kUnswizzledLoad, kWrongStoreSwizzle}) {
      EXPECT_FALSE(MatchesMma(bug)) << "bug " << static_cast<int>(bug) << ", seed " << seed;
    }
  }
}

TEST(EmulatedHopperDeathTest, BrokenProtocolsStopTheProcessOnEverySeed) {
  for (const int seed : kSeeds) {
    SCOPED_TRACE(seed);
    const ScopedSettings settings({.seed = seed});
    EXPECT_DEATH(MatchesMma(kNoWaitForLoad), "too many arrivals");
    EXPECT_DEATH(MatchesMma(kWrongPhase), "too many arrivals|deadlock");
    EXPECT_DEATH(MatchesMma(kTooFewBytes), "deadlock|in flight");
    EXPECT_DEATH(MatchesMma(kTooManyBytes), "deadlock.* lacks 0 arrivals and 16 bytes");
    EXPECT_DEATH(MatchesMma(kNoWgmmaFence), "lacks its fence");
    EXPECT_DEATH(MatchesMma(kDescriptorPastTheEnd), "outside the block's shared memory");
    EXPECT_DEATH(MatchesMma(kOneWarpSkipsWgmma), "did not run the same wgmma");
    EXPECT_DEATH(MatchesMma(kNoClusterSync), "not initialised");
    EXPECT_DEATH(MatchesMma(kLeavesClusterEarly), "has already ended");
    EXPECT_DEATH(MatchesMma(kTooManyRegisters), "more registers than there are");
  }
}

TEST(EmulatedHopperDeathTest, OtherCardsLackTheInstructions) {
  const ScopedSettings settings({.capability = 100});
  EXPECT_DEATH(MatchesMma(kNone), "no sm_90a instructions");
}

absl::StatusOr<CUtensorMap> MapWords(const int* data, TensorDimension x, TensorDimension y,
                                     int swizzle = 0) {
  return EncodeTensorMap(data, CU_TENSOR_MAP_DATA_TYPE_INT32, {x, y}, swizzle);
}

TEST(EmulatedHopper, BoxesAreCutAtTheirTensorsEdges) {
  std::vector<int> words(3 * 12);
  std::iota(words.begin(), words.end(), 0);
  const DeviceArray tensor(words);
  const DeviceArray<int> loaded(16);
  // Two rows of six words, in an array that has three of twelve.
  EXPECT_CUDA(
      LoadAndStoreBox(*MapWords(tensor.data(), {6, 8}, {2, 2, 48}), 4, 1, 16, loaded.data()));
  EXPECT_THAT(loaded.Read(), ElementsAre(16, 17, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0));
  std::ranges::copy(std::array{116, 117, 100, 100}, words.begin() + 16);
  EXPECT_EQ(tensor.Read(), words);
}

TEST(EmulatedHopper, MapsKeepToTheDriversLimits) {
  const DeviceArray<int> tensor(4);
  const int* data = tensor.data();
  EXPECT_TRUE(MapWords(data, {64, 32}, {300, 256, 256}, 128).ok());
  EXPECT_FALSE(MapWords(data + 1, {64, 32}, {300, 256, 256}, 128).ok());
  EXPECT_FALSE(MapWords(data, {64, 64}, {300, 256, 256}, 128).ok());
  EXPECT_FALSE(MapWords(data, {64, 30}, {300, 256, 256}).ok());
  EXPECT_FALSE(MapWords(data, {64, 32}, {0, 256, 256}, 128).ok());
  EXPECT_FALSE(MapWords(data, {64, 32}, {300, 257, 256}, 128).ok());
  EXPECT_THAT(MapWords(data, {64, 32}, {300, 256, 264}, 128).status().ToString(),
              testing::HasSubstr("(size 300, box 256, stride 264)"));
}

// Four arrays of zeros, for kernels that run one by one or in a graph.
class DependentLaunch : public testing::TestWithParam<std::tuple<int, bool>> {
 protected:
  int* Array(int i) const { return arrays_.data() + i * Link::kWords; }

  // Whether each array ends up full of its value.
  bool Gives(std::array<int, 4> values, std::initializer_list<Link> links) const {
    const bool graph = std::get<1>(GetParam());
    if (graph) stream_.BeginCapture();
    EXPECT_CUDA(cudaMemsetAsync(Array(0), 0, 4 * sizeof(int[Link::kWords]), stream_.handle));
    for (const Link& link : links) EXPECT_CUDA(QueueLink(link, stream_.handle));
    if (graph) {
      cudaGraphExec_t executable = stream_.Instantiate();
      for (int replay = 0; replay < 2; ++replay) {
        EXPECT_CUDA(cudaGraphLaunch(executable, stream_.handle));
      }
      EXPECT_CUDA(cudaGraphExecDestroy(executable));
    }
    EXPECT_CUDA(cudaStreamSynchronize(stream_.handle));
    std::vector<int> wanted;
    for (const int value : values) wanted.insert(wanted.end(), Link::kWords, value);
    return arrays_.Read() == wanted;
  }

  const ScopedSettings settings_{{.seed = std::get<0>(GetParam())}};
  const DeviceArray<int> arrays_{std::vector<int>(4 * Link::kWords, 9)};
  const TestStream stream_;
};

TEST_P(DependentLaunch, AReadBeforeTheWaitIsStale) {
  for (const Link::Read read : {Link::kPlain, Link::kCopyAsync, Link::kTma}) {
    const Link first = {Array(0), Array(1)};
    Link second = {Array(1), Array(2), read};
    EXPECT_TRUE(Gives({0, 1, 2, 0}, {first, second})) << read;
    second.reads_early = true;
    EXPECT_FALSE(Gives({0, 1, 2, 0}, {first, second})) << read;
    second.dependent = false;
    EXPECT_TRUE(Gives({0, 1, 2, 0}, {first, second})) << read;
  }
}

TEST_P(DependentLaunch, AWriteBeforeTheWaitSpoilsTheEarlierKernelsInput) {
  const Link first = {Array(0), Array(1)};
  Link second = {.in = Array(3), .out = Array(0), .reads_early = true};
  EXPECT_TRUE(Gives({1, 1, 0, 0}, {first, second}));
  second.writes_early = true;
  EXPECT_FALSE(Gives({1, 1, 0, 0}, {first, second}));
}

TEST_P(DependentLaunch, EarlySignalsLetAKernelOvertakeSeveral) {
  const Link first = {Array(0), Array(1)};
  const Link bystander = {Array(0), Array(2)};
  const Link holds_back = {.in = Array(0), .out = Array(2), .signals_early = false};
  const Link last = {.in = Array(1), .out = Array(3), .reads_early = true};
  EXPECT_FALSE(Gives({0, 1, 1, 2}, {first, bystander, bystander, bystander, last}));
  EXPECT_TRUE(Gives({0, 1, 1, 2}, {first, bystander, holds_back, bystander, last}));
}

TEST_P(DependentLaunch, NothingOvertakesACopy) {
  EXPECT_TRUE(Gives({0, 1, 0, 0}, {{.in = Array(0), .out = Array(1), .reads_early = true}}));
}

INSTANTIATE_TEST_SUITE_P(OnEverySeed, DependentLaunch,
                         testing::Combine(testing::ValuesIn(kSeeds), testing::Bool()));

TEST(DependentLaunchDeathTest, AKernelMustWait) {
  const DeviceArray<int> words(Link::kWords);
  EXPECT_DEATH(
      {
        EXPECT_CUDA(QueueLink({.in = words.data(), .out = words.data(), .waits = false}, nullptr));
        words.Read();
      },
      "never waited");
  const ScopedSettings settings({.capability = 89});
  EXPECT_EQ(QueueLink({words.data(), words.data()}, nullptr), cudaErrorInvalidValue);
}

}  // namespace
}  // namespace longleaf::emulator
