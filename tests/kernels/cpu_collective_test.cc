#include "kernels/cpu/cpu_collective.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <bit>
#include <fstream>
#include <random>
#include <sstream>
#include <thread>

#include "absl/time/clock.h"

namespace longleaf {
namespace {

enum class Sharing : uint8_t { kAll, kNone, kAllButLast };

// Runs `body(rank, collective)` on a thread for each rank.
void RunGroup(int size, Sharing sharing, const std::function<void(int, Collective&)>& body,
              absl::Duration timeout = absl::Seconds(60)) {
  std::vector<std::string> board(size);
  std::barrier barrier(size);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      const auto exchange = [&](std::string message) {
        board[rank] = std::move(message);
        barrier.arrive_and_wait();
        std::vector<std::string> all = board;
        barrier.arrive_and_wait();
        return all;
      };
      const bool share =
          sharing == Sharing::kAll || (sharing == Sharing::kAllButLast && rank < size - 1);
      auto collective = ConnectCpuRanks({.rank = rank,
                                         .size = size,
                                         .exchange = exchange,
                                         .share_memory = share,
                                         .timeout = timeout});
      ASSERT_TRUE(collective.ok()) << collective.status();
      body(rank, **collective);
      barrier.arrive_and_wait();
    });
  }
}

template <class T>
Tensor View(std::vector<T>& values, int rows, int columns, int stride) {
  return {reinterpret_cast<std::byte*>(values.data()), sizeof(T) == 4 ? DType::kF32 : DType::kBF16,
          rows, columns, stride};
}

// Uneven, sometimes empty, and in any order.
std::vector<Range> RandomRanges(int size, int columns, std::mt19937& random) {
  std::vector<int> cuts = {0, columns};
  for (int i = 1; i < size; ++i) cuts.push_back(static_cast<int>(random() % columns) / 16 * 16);
  std::ranges::sort(cuts);
  std::vector<Range> ranges(size);
  for (int i = 0; i < size; ++i) ranges[i] = {cuts[i], cuts[i + 1]};
  std::ranges::shuffle(ranges, random);
  return ranges;
}

// The padding between rows differs from rank to rank, and must stay as it is.
void CheckGather(int rank, Collective& collective, int rows, int columns,
                 const std::vector<Range>& owned, int salt, bool to_all = true) {
  const int stride = RoundUp(columns, 8) + 8;
  std::vector<uint16_t> actual(static_cast<size_t>(rows) * stride, rank);
  std::vector<uint16_t> expected = actual;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const int at = row * stride + column;
      expected[at] = static_cast<uint16_t>(at % 65521 + salt);
      if (column >= owned[rank].begin && column < owned[rank].end) actual[at] = expected[at];
    }
  }
  if (to_all) {
    collective.AllGather(View(actual, rows, columns, stride), owned);
  } else {
    if (rank != 0) expected = actual;
    collective.Gather(View(actual, rows, columns, stride), owned);
  }
  EXPECT_TRUE(collective.status().ok()) << collective.status();
  EXPECT_TRUE(actual == expected) << rows << " x " << columns << " on rank " << rank;
}

class CpuCollectiveTest : public testing::TestWithParam<Sharing> {};

TEST_P(CpuCollectiveTest, GathersRandomRanges) {
  for (const int size : {1, 2, 3, 5}) {
    RunGroup(size, GetParam(), [&](int rank, Collective& collective) {
      std::mt19937 random(size);
      for (int op = 0; op < 100; ++op) {
        const int rows = static_cast<int>(random() % 6);
        const int columns = 1 + static_cast<int>(random() % 300);
        const bool to_all = random() % 2 == 0;
        CheckGather(rank, collective, rows, columns, RandomRanges(size, columns, random), op,
                    to_all);
      }
    });
  }
}

TEST_P(CpuCollectiveTest, GathersMoreThanOneRoundHolds) {
  RunGroup(3, GetParam(), [](int rank, Collective& collective) {
    for (const bool to_all : {false, true}) {
      CheckGather(rank, collective, 700, 3333, {{3216, 3333}, {16, 3216}, {0, 16}}, 0, to_all);
    }
    EXPECT_GT(collective.seconds(), 0);
  });
}

TEST_P(CpuCollectiveTest, BroadcastsFromRankZero) {
  RunGroup(3, GetParam(), [](int rank, Collective& collective) {
    for (const size_t bytes : {0, 1, 1000, 5'000'001, 7}) {
      std::string expected(bytes, 0);
      for (size_t i = 0; i < bytes; ++i) expected[i] = static_cast<char>((i + bytes) % 251);
      std::string actual = rank == 0 ? expected : std::string(bytes, 'x');
      collective.Broadcast(actual.data(), bytes);
      EXPECT_TRUE(actual == expected) << bytes << " bytes on rank " << rank;
    }
  });
}

TEST_P(CpuCollectiveTest, AddsInRankOrder) {
  constexpr int kRows = 90;
  constexpr int kColumns = 1004;
  const auto terms = [](int rank) {
    std::mt19937 random(rank);
    std::vector<float> values(size_t{kRows} * kColumns);
    for (float& value : values) value = std::uniform_real_distribution<float>(-9, 9)(random);
    return values;
  };
  std::vector<float> expected = terms(0);
  for (int rank = 1; rank < 4; ++rank) {
    std::ranges::transform(expected, terms(rank), expected.begin(), std::plus());
  }
  RunGroup(4, GetParam(), [&](int rank, Collective& collective) {
    std::vector<float> values = terms(rank);
    collective.AllReduce(View(values, kRows, kColumns, kColumns));
    EXPECT_TRUE(values == expected) << "on rank " << rank;
  });
}

TEST_P(CpuCollectiveTest, SumsInBf16WithoutLosingABit) {
  constexpr int kRows = 141;  // More than a round of shared memory, which ends inside a row.
  constexpr int kColumns = 1001;
  constexpr int kStride = 1004;
  RunGroup(3, GetParam(), [](int rank, Collective& collective) {
    std::mt19937 random(1);
    std::vector<float> values(size_t{kRows} * kStride, static_cast<float>(rank) + 0.1F);
    std::vector<float> expected = values;
    for (int i = 0; i < kRows * kStride; ++i) {
      if (i % kStride >= kColumns) continue;
      expected[i] = std::bit_cast<float>(static_cast<uint32_t>(random() & 0xBFFF0000)) + 0.0F;
      values[i] = static_cast<int>(random() % 3) == rank ? expected[i] : 0;
    }
    collective.AllReduceInBf16(View(values, kRows, kColumns, kStride));
    EXPECT_TRUE(values == expected) << "on rank " << rank;
  });
}

TEST_P(CpuCollectiveTest, WaitsForALateRank) {
  RunGroup(3, GetParam(), [](int rank, Collective& collective) {
    for (int late = 0; late < 3; ++late) {
      if (rank == late) absl::SleepFor(absl::Milliseconds(20));
      CheckGather(rank, collective, 2, 48, {{0, 16}, {16, 32}, {32, 48}}, late);
    }
  });
}

TEST_P(CpuCollectiveTest, AbortBreaksOffAWaitAndLaterOpsDoNothing) {
  const absl::Status reason = absl::UnavailableError("rank 0 froze");
  RunGroup(2, GetParam(), [&](int rank, Collective& collective) {
    if (rank == 0) return;
    const std::jthread watcher([&] {
      absl::SleepFor(absl::Milliseconds(30));
      collective.Abort(reason);
    });
    const absl::Time start = absl::Now();
    int value = 7;
    collective.Broadcast(&value, sizeof value);
    collective.Broadcast(&value, sizeof value);
    EXPECT_LT(absl::Now() - start, absl::Seconds(10));
    EXPECT_EQ(collective.status(), reason);
    EXPECT_EQ(value, 7);
  });
}

TEST_P(CpuCollectiveTest, GivesUpOnARankThatNeverComes) {
  const auto body = [](int rank, Collective& collective) {
    if (rank == 0) return;
    int value = 0;
    collective.Broadcast(&value, sizeof value);
    EXPECT_EQ(collective.status().code(), absl::StatusCode::kUnavailable);
  };
  RunGroup(2, GetParam(), body, absl::Milliseconds(50));
}

INSTANTIATE_TEST_SUITE_P(Transports, CpuCollectiveTest,
                         testing::Values(Sharing::kAll, Sharing::kNone), [](const auto& info) {
                           return info.param == Sharing::kAll ? "SharedMemory" : "Gloo";
                         });

// The permissions of the segments that this process made, as the kernel lists them.
std::vector<std::string> OwnSegments() {
  std::ifstream table("/proc/sysvipc/shm");
  std::vector<std::string> modes;
  for (std::string line; std::getline(table, line);) {
    std::string key, id, mode, size, creator;
    std::istringstream(line) >> key >> id >> mode >> size >> creator;
    if (creator == std::to_string(getpid())) modes.push_back(mode);
  }
  return modes;
}

TEST(SharedMemoryTest, IsPrivateAndGoesWithItsLastUser) {
  RunGroup(2, Sharing::kAll, [](int, Collective&) {
    EXPECT_EQ(OwnSegments(), std::vector<std::string>{"1600"});  // 01000 is SHM_DEST.
  });
  EXPECT_TRUE(OwnSegments().empty());
}

TEST(SharedMemoryTest, AllFallBackToGlooIfOneRankCannotShare) {
  RunGroup(3, Sharing::kAllButLast, [](int rank, Collective& collective) {
    CheckGather(rank, collective, 2, 48, {{0, 16}, {16, 32}, {32, 48}}, 0);
    EXPECT_TRUE(OwnSegments().empty());
  });
}

}  // namespace
}  // namespace longleaf
