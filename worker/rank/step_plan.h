// What the leader tells the ranks to do in one step.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/paged_kv.h"
#include "kernels/sampling.h"
#include "worker/rank/memory_plan.h"

namespace longleaf {

struct ImportedPage {
  PageRef page;
  int32_t first_position = 0;
};

struct PoolPlan {
  std::vector<PageCopy> copies;
  std::vector<PageCopy> background_copies;
  std::vector<PageTableEdit> table_edits;
  std::vector<PageRef> exports;
  std::vector<ImportedPage> imports;
  std::vector<std::byte> import_bytes;  // This rank's slices of each.
};

// The parts run in this order. A plan may have no rows.
struct StepPlan {
  // Settles the last pass; these refer to its rows and segments.
  std::vector<int32_t> kept_rows;
  std::vector<FilledPage> filled_pages;

  std::vector<PoolPlan> pools;

  int32_t table_entries = 0;  // See RankTables.
  std::vector<Segment> segments;
  std::vector<FilledPage> filled_in_pass;  // See Batch::filled_pages.
  std::vector<int32_t> picks;              // Rows whose logits are wanted, ascending.
  // Only the leader has these. They reach the others through the collective.
  std::vector<Row> rows;

  // Not 0 if the leader will send another plan before it waits for this one.
  int32_t overlapped = 0;

  bool HasExports() const {
    return std::ranges::any_of(pools, [](const PoolPlan& pool) { return !pool.exports.empty(); });
  }
  int RowCount() const {
    return segments.empty() ? 0 : segments.back().first_row + segments.back().rows;
  }
};

// What the leader samples from a pass's logits. It is written while the pass runs, since it may
// depend on tokens that the step before has only just drawn.
struct SamplePlan {
  std::vector<SampleRow> rows;  // One for each pick.
  std::vector<LogitEdit> edits;
  std::vector<MaskWord> masks;

  // The row's edits are those appended since the last row's.
  void Add(SampleRow row) {
    row.first_edit = rows.empty() ? 0 : rows.back().first_edit + rows.back().edits;
    row.edits = static_cast<int32_t>(edits.size()) - row.first_edit;
    rows.push_back(row);
  }
};

// Leaves out what only the leader has. The bytes are covered by the protocol version.
std::string EncodePlan(const StepPlan& plan);
absl::StatusOr<StepPlan> DecodePlan(std::string_view bytes);

// Whether a follower can run `plan`, after the pass of `last`, within its memory.
absl::Status CheckPlan(const StepPlan& plan, const StepPlan& last, const Setup& setup,
                       const MemoryPlan& memory);

}  // namespace longleaf
