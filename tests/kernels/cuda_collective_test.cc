// NCCL groups, with a thread and a GPU for each rank.
#include <gmock/gmock.h>

#include <algorithm>
#include <thread>

#include "absl/time/clock.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/kv_rig.h"
#include "tests/kernels/meeting.h"

namespace longleaf {
namespace {

using testing::HasSubstr;

class NcclTest : public testing::TestWithParam<std::tuple<BackendCase, int>> {
 protected:
  void SetUp() override {
    if (const auto& emulate = std::get<0>(GetParam()).emulate) emulation_ = emulate();
    if (Must(CountCudaDevices()) < size_) GTEST_SKIP() << "DID NOT RUN: too few GPUs";
  }

  static std::unique_ptr<Backend> Open(int device) {
    BackendOptions options = std::get<0>(GetParam()).options;
    options.device = device;
    return Must(CreateCudaBackend(options));
  }

  void OnEachRank(const std::function<void(int rank)>& body) const {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size_; ++rank) threads.emplace_back(body, rank);
  }

  GroupOptions Options(int rank, absl::Duration timeout = absl::Seconds(60)) {
    GroupOptions options = meeting_.Options(rank, timeout);
    if (apart_) options.address = "127.0.0." + std::to_string(rank + 1);
    return options;
  }

  void RunGroup(const std::function<void(int rank, Bench&)>& body) {
    OnEachRank([&](int rank) {
      Bench bench(Open(rank), Bench::kLimits, Options(rank));
      body(rank, bench);
      meeting_.Wait();
    });
  }

  // A replayed step whose result shows that every rank took part.
  void Step(int rank, Bench& bench, Tensor values, int step) const {
    bench.Write(values, std::vector(16, static_cast<float>(step * (rank + 1))));
    bench.backend().Replay(1, [&] { bench.group().AllReduce(values); });
  }
  void CheckSteps(int rank, Bench& bench, Tensor values) const {
    for (int step = 1; step <= 3; ++step) {
      Step(rank, bench, values, step);
      const int sum = step * size_ * (size_ + 1) / 2;
      EXPECT_EQ(bench.Read(values), std::vector(16, static_cast<float>(sum)));
    }
  }

  void AbortAndFormAgain();

  const int size_ = std::get<1>(GetParam());
  Meeting meeting_{size_};
  // As if on separate hosts, where it is a kernel that waits for a late rank, and not a thread.
  bool apart_ = false;
  std::shared_ptr<void> emulation_;
};

INSTANTIATE_TEST_SUITE_P(Ops, NcclTest,
                         testing::Combine(testing::ValuesIn(CudaCases()), testing::Values(2, 4)),
                         [](const auto& test) {
                           return std::get<0>(test.param).name + "_" +
                                  std::to_string(std::get<1>(test.param));
                         });

TEST_P(NcclTest, BroadcastsFromRankZero) {
  RunGroup([&](int rank, Bench& bench) {
    char* bytes = bench.NewArray(std::vector(5, static_cast<char>('a' + rank)));
    bench.group().Broadcast(bytes, 3);
    const char own = static_cast<char>('a' + rank);
    EXPECT_THAT(bench.ReadArray(bytes, 5), testing::ElementsAre('a', 'a', 'a', own, own));
    EXPECT_GT(bench.group().seconds(), 0);
  });
}

TEST_P(NcclTest, GathersUnevenEmptyAndShuffledRanges) {
  RunGroup([&](int rank, Bench& bench) {
    std::mt19937 random(size_);
    for (int trial = 0; trial < 24; ++trial) {
      const bool to_all = trial % 8 < 4;
      const int rows = trial % 4 == 3 ? 1 : 1 + static_cast<int>(random() % 5);
      const int columns = 1 + static_cast<int>(random() % (trial % 3 == 0 ? 9000 : 101));
      std::vector<int> cuts = {0, columns};
      for (int i = 1; i < size_; ++i)
        cuts.push_back(static_cast<int>(random() % columns / 16 * 16));
      std::ranges::sort(cuts);
      std::vector<Range> owned(size_);
      for (int i = 0; i < size_; ++i) owned[i] = {cuts[i], cuts[i + 1]};
      std::ranges::shuffle(owned, random);

      // Three more columns, which must stay each rank's own.
      const int width = columns + 3;
      std::vector<float> expected = RandomNumbers(random, rows * width);
      std::vector<float> start(expected.size(), static_cast<float>(rank));
      for (int i = 0; i < rows * width; ++i) {
        if (i % width >= columns) expected[i] = start[i];
        if (i % width >= owned[rank].begin && i % width < owned[rank].end) start[i] = expected[i];
      }
      const Tensor wide =
          bench.NewTensor(trial % 2 == 0 ? DType::kF32 : DType::kBF16, rows, width, start);
      const double before = bench.group().seconds();
      if (to_all) {
        bench.group().AllGather(wide.Columns({0, columns}), owned);
      } else {
        bench.group().Gather(wide.Columns({0, columns}), owned);
      }
      EXPECT_TRUE(bench.Read(wide) == (to_all || rank == 0 ? expected : start))
          << "trial " << trial << " on rank " << rank;
      EXPECT_GT(bench.group().seconds(), before);
    }
  });
}

TEST_P(NcclTest, GathersEqualSharesOfOneRowInPlace) {
  constexpr int kShare = 24;
  RunGroup([&](int rank, Bench& bench) {
    std::vector<Range> owned;
    std::vector<float> expected;
    for (int r = 0; r < size_; ++r) {
      owned.push_back({r * kShare, (r + 1) * kShare});
      expected.insert(expected.end(), kShare, static_cast<float>(r));
    }
    expected.push_back(static_cast<float>(rank));
    for (const DType type : {DType::kF32, DType::kBF16}) {
      const int width = size_ * kShare + 1;
      const Tensor wide = bench.NewTensor(type, 1, width, std::vector(width, expected.back()));
      const double before = bench.group().seconds();
      bench.group().AllGather(wide.Columns({0, width - 1}), owned);
      EXPECT_EQ(bench.Read(wide), expected);
      EXPECT_GT(bench.group().seconds(), before);
    }
  });
}

TEST_P(NcclTest, SumsDenseAndStridedTensorsToTheSameBits) {
  constexpr int kRows = 3;
  constexpr int kColumns = 40;
  std::vector<std::vector<float>> inputs;
  std::mt19937 random(1);
  for (int rank = 0; rank < size_; ++rank) {
    inputs.push_back(RandomNumbers(random, kRows * kColumns));
    for (float& number : inputs.back()) number /= 3;
  }
  for (const bool dense : {true, false}) {
    std::vector<std::vector<float>> sums(size_);
    RunGroup([&](int rank, Bench& bench) {
      Tensor values = bench.NewTensor(DType::kF32, kRows, kColumns);
      if (dense) values.stride = kColumns;
      bench.Write(values, inputs[rank]);
      bench.group().AllReduce(values);
      sums[rank] = bench.Read(values);
    });
    for (const std::vector<float>& sum : sums) EXPECT_TRUE(SameBits(sum, sums[0]));
    for (int i = 0; i < kRows * kColumns; ++i) {
      double expected = 0;
      for (const std::vector<float>& input : inputs) expected += input[i];
      ASSERT_NEAR(sums[0][i], expected, 1e-6);
    }
  }
}

// As a pass starts and ends: plainly, captured and replayed.
TEST_P(NcclTest, SumsInBf16AndGathersInAGraph) {
  constexpr int kRows = 3;
  constexpr int kColumns = 600;
  RunGroup([&](int rank, Bench& bench) {
    std::mt19937 random(1);
    const Tensor sums = bench.NewTensor(DType::kF32, kRows, kColumns);
    const Tensor shares = bench.NewTensor(DType::kF32, 1, 16 * size_);
    std::vector<Range> owned;
    for (int r = 0; r < size_; ++r) owned.push_back({16 * r, 16 * (r + 1)});
    for (int step = 0; step < 3; ++step) {
      const std::vector<float> expected = RandomNumbers(random, kRows * kColumns);
      std::vector<float> terms = expected;
      for (float& term : terms) term = static_cast<int>(random() % size_) == rank ? term : 0;
      const std::vector<float> whole = RandomNumbers(random, shares.columns);
      bench.Write(sums, terms);
      bench.Write(shares.Columns(owned[rank]), {&whole[16 * rank], &whole[16 * rank] + 16});
      bench.backend().Replay(1, [&] {
        bench.group().AllReduceInBf16(sums);
        bench.group().Gather(shares, owned);
      });
      EXPECT_TRUE(SameBits(bench.Read(sums), expected)) << "step " << step;
      const std::vector<float> gathered = bench.Read(shares);
      EXPECT_EQ(gathered == whole, rank == 0) << "step " << step;
    }
  });
}

TEST_P(NcclTest, ADraftModelsGroupOfOneSharesTheDevice) {
  RunGroup([&](int rank, Bench& bench) {
    const Tensor values = bench.NewTensor(DType::kF32, 1, 16, std::vector(16, 2.0F));
    std::unique_ptr<Collective> solo;
    if (rank == 0) {
      solo = Must(bench.backend().Connect({}));
      solo->AllReduce(values);
      EXPECT_EQ(bench.backend().Finish(*solo), absl::OkStatus());
      EXPECT_EQ(bench.Read(values), std::vector(16, 2.0F));
    }
    CheckSteps(rank, bench, values);
  });
}

TEST_P(NcclTest, ALateRankMayFreeMemoryWhileItsPeersAreAtACollective) {
  RunGroup([&](int rank, Bench& bench) {
    const Tensor values = bench.NewTensor(DType::kF32, 1, 16);
    for (int step = 0; step < 3; ++step) {  // Plainly, captured and replayed.
      if (rank == 0) {
        absl::SleepFor(absl::Milliseconds(30));
        Must(bench.backend().Allocate(1)).reset();
      }
      Step(rank, bench, values, 0);
      EXPECT_EQ(bench.Read(values), std::vector(16, 0.0F));
    }
  });
}

TEST_P(NcclTest, AnAbortedBroadcastDeliversPadding) {
  apart_ = true;
  RunGroup([&](int rank, Bench& bench) {
    Row* rows = bench.NewArray(std::vector(40, Row{.segment = 0}));
    bench.Finish();
    meeting_.Wait();
    if (rank != 0) {
      bench.group().Broadcast(rows, 40 * sizeof(Row));
      bench.group().Abort(absl::UnavailableError("the leader is gone"));
      EXPECT_FALSE(bench.backend().Finish(bench.group()).ok());
    }
    meeting_.Wait();
    bench.Regroup({});
    for (const Row& row : bench.ReadArray(rows, 40)) EXPECT_EQ(row.segment, rank == 0 ? 0 : -1);
  });
}

void NcclTest::AbortAndFormAgain() {
  RunGroup([&](int rank, Bench& bench) {
    const Tensor values = bench.NewTensor(DType::kF32, 1, 16);
    CheckSteps(rank, bench, values);
    meeting_.Wait();
    if (rank != size_ - 1) {
      const absl::Status reason = absl::UnavailableError("the last rank is gone");
      const std::jthread control([&] {
        absl::SleepFor(absl::Milliseconds(30));
        bench.group().Abort(reason);
      });
      for (int step = 0; step < 3; ++step) {
        Step(rank, bench, values, 1);
        EXPECT_EQ(bench.backend().Finish(bench.group()), reason);
      }
    }
    meeting_.Wait();
    bench.Regroup(Options(rank));
    CheckSteps(rank, bench, values);
  });
}

TEST_P(NcclTest, AnotherThreadAbortsAWaitingThreadAndTheGroupFormsAgain) { AbortAndFormAgain(); }

TEST_P(NcclTest, AnotherThreadAbortsAStuckGraphAndTheGroupFormsAgain) {
  apart_ = true;
  AbortAndFormAgain();
}

TEST_P(NcclTest, AStepThatARankSkipsEndsAtTheDeadline) {
  apart_ = size_ == 2;
  // Forming a group is under the same deadline, and takes seconds on real cards.
  OnEachRank([&](int rank) {
    Bench bench(Open(rank), Bench::kLimits, Options(rank, absl::Seconds(emulation_ ? 1 : 15)));
    if (rank != 0) {
      Step(rank, bench, bench.NewTensor(DType::kF32, 1, 16), 1);
      const absl::Status status = bench.backend().Finish(bench.group());
      EXPECT_TRUE(absl::IsDeadlineExceeded(status)) << status;
    }
    meeting_.Wait();
  });
}

TEST_P(NcclTest, RanksThatShareAGpuAreRefused) {
  OnEachRank([&](int rank) {
    const std::unique_ptr<Backend> backend = Open(0);
    EXPECT_THAT(backend->Connect(meeting_.Options(rank)).status().ToString(),
                HasSubstr("NCCL failed forming the group"));
  });
}

using LostRowsTest = BackendTest;

INSTANTIATE_TEST_SUITE_P(Ops, LostRowsTest, testing::ValuesIn(CudaCases()),
                         testing::PrintToStringParamName());

// What a GPU's follower runs after an aborted broadcast.
TEST_P(LostRowsTest, SegmentsWhoseRowsArePaddingReadNoPage) {
  for (const NamedRule& named : EveryRule()) {
    const auto kv = Must(backend().CreateKv({.shape = {type(), 64, 2, 1, named.rule},
                                             .capacity = {1, 0, 1, 0, 1},
                                             .rotary = AttentionModel().MakeRotary(),
                                             .max_rows = 2,
                                             .max_heads = 1,
                                             .max_context = 1024}));
    const auto* rows = reinterpret_cast<const Row*>(bench().NewBytes(2 * sizeof(Row)));
    const Batch batch = {rows, bench().NewArray<Segment>({{.rows = 2, .committed = 600}, {}}),
                         /*pages=*/nullptr, 2, true};
    const std::vector<float> untouched(2 * 128, 1);
    const Tensor out = bench().NewTensor(type(), 2, 128, untouched);
    kv->Prepare(batch);
    kv->Write(batch, {.heads = 1}, bench().NewTensor(DType::kF32, 2, 256));
    kv->Attend(batch, {.heads = 1}, out);
    EXPECT_EQ(bench().Read(out), untouched) << named.name;
  }
}

}  // namespace
}  // namespace longleaf
