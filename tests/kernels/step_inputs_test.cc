// What lets a step be queued behind one that has not ended.
#include <algorithm>
#include <array>

#include "tests/kernels/backends.h"

namespace longleaf {
namespace {

using StepInputsTest = BackendTest;
INSTANTIATE_FOR_BACKENDS(StepInputsTest);

TEST_P(StepInputsTest, EditsChangeOnlyTheirEntries) {
  std::vector<PageRef> expected(1000, {7, 8, 9});
  PageRef* table = bench().NewArray(expected);
  std::vector<PageTableEdit> edits;
  for (int32_t entry = 999; entry > 0; entry -= 3) {
    expected[entry] = edits.emplace_back(PageTableEdit{entry, {entry, ~entry, 5}}).page;
  }
  backend().EditPageTable(table, bench().NewArray(edits), static_cast<int>(edits.size()));
  const auto same = [](PageRef a, PageRef b) {
    return a.id == b.id && a.home == b.home && a.serial == b.serial;
  };
  EXPECT_TRUE(std::ranges::equal(bench().ReadArray(table, expected.size()), expected, same));
}

TEST_P(StepInputsTest, RowsTakeTheirTokensFromEarlierSamples) {
  constexpr int kRows = 300;
  std::vector<Sampled> results(kRows);
  std::vector<Row> rows(kRows);
  for (int i = 0; i < kRows; ++i) {
    results[i].draws[0] = 1000 + i;
    rows[i].token = i % 3 == 0 ? i : Row::Drawn(kRows - 1 - i);
  }
  Row* on_device = bench().NewArray(rows);
  backend().FillDrawnTokens(on_device, kRows, bench().NewArray(results));
  rows = bench().ReadArray(on_device, kRows);
  for (int i = 0; i < kRows; ++i) EXPECT_EQ(rows[i].token, i % 3 == 0 ? i : 1000 + kRows - 1 - i);
}

// The queue never empties, and the copies go several times round a GPU's staging.
TEST_P(StepInputsTest, ATicketDeliversItsDownloadsWhileLaterWorkIsQueued) {
  constexpr size_t kCount = 700'001;
  std::byte* memory = bench().NewBytes(kCount * sizeof(int));
  std::array<std::vector<int>, 2> received;
  Ticket last{};
  for (int round = 0; round < 20; ++round) {
    backend().Upload(memory, std::vector(kCount, round).data(), kCount * sizeof(int));
    received[round % 2].resize(kCount);
    backend().Download(received[round % 2].data(), memory, kCount * sizeof(int));
    const Ticket before = std::exchange(last, backend().Mark());
    if (round == 0) continue;
    Must(backend().Await(before, bench().group()));
    EXPECT_TRUE(received[1 - round % 2] == std::vector(kCount, round - 1)) << round;
  }
  bench().Finish();
}

}  // namespace
}  // namespace longleaf
