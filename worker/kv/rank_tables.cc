#include "worker/kv/rank_tables.h"

#include <algorithm>
#include <bit>

namespace longleaf {
namespace {

constexpr unsigned kShortestRun = 16;
// A table that has missed more moves than this is sent whole.
constexpr size_t kMovesKept = 1 << 14;

unsigned RunLength(int pages) { return std::bit_ceil(std::max<unsigned>(pages, kShortestRun)); }

}  // namespace

// Every sequence may have left a run of each length behind.
int64_t RankTables::MostEntries(int sequences, int pages) {
  const uint64_t entries = uint64_t{2} * sequences * RunLength(pages);
  return std::max<int64_t>(kLeastCapacity, static_cast<int64_t>(std::bit_ceil(entries)));
}

void RankTables::Fit(TableCopy& copy, int pages) {
  if (pages <= copy.entries.size()) return;
  Free(copy);
  const unsigned length = RunLength(pages);
  std::vector<int>& free = free_runs_[std::countr_zero(length)];
  if (free.empty()) {
    free.push_back(end_);
    end_ += static_cast<int>(length);
    while (capacity_ < end_) capacity_ *= 2;
  }
  copy.entries = {free.back(), free.back() + static_cast<int>(length)};
  free.pop_back();
}

std::vector<int> RankTables::Refresh(TableCopy& copy, std::span<const int> pages) {
  const int size = static_cast<int>(pages.size());
  const int64_t missed = move_count_ - copy.moves_seen;
  std::vector<int> stale;
  if (copy.capacity != capacity_ || missed > std::ssize(moves_)) {
    copy.current = 0;
  } else {
    for (auto move = moves_.end() - missed; move != moves_.end(); ++move) {
      if (move->index < copy.current && pages[move->index] == move->page) {
        stale.push_back(move->index);
      }
    }
  }
  for (int index = copy.current; index < size; ++index) stale.push_back(index);
  copy = {copy.entries, size, move_count_, capacity_};
  return stale;
}

void RankTables::Free(TableCopy& copy) {
  if (const unsigned length = copy.entries.size(); length > 0) {
    free_runs_[std::countr_zero(length)].push_back(copy.entries.begin);
  }
  copy = {};
}

void RankTables::NoteMove(int page, int index) {
  if (moves_.size() == kMovesKept) moves_.pop_front();
  moves_.push_back({page, index});
  ++move_count_;
}

}  // namespace longleaf
