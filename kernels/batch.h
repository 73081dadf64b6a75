// The rows of one step, as the kernels see them.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/attention_rule.h"
#include "kernels/tensor.h"

namespace longleaf {

inline constexpr int kMaxTreeNodes = 64;

// One token. Its key and value go to place `slot` of its sequence's pages.
//
// In a chain, `ancestors` is 0, `slot` equals `position`, and each key lies at its position.
// In a tree, bit i says that slot `committed + i` is the row itself or one of its ancestors: the
// d-th set bit holds the key of position `committed + d`. Ancestors may come from an earlier step.
struct Row {
  // Stands for the token that an earlier step's sample draws, before the host has seen it.
  static constexpr int32_t Drawn(int sample) { return ~sample; }

  int32_t token = 0;
  int32_t position = 0;
  int32_t slot = 0;
  int32_t segment = -1;  // Negative in padding, which reads and writes no KV.
  uint64_t ancestors = 0;
};

// The consecutive rows of one sequence: all of a chain, or all of a tree.
struct Segment {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t committed = 0;    // Positions whose keys were final before this step.
  int32_t stored = 0;       // Slots below this already hold their keys, and are not written again.
  int32_t first_entry = 0;  // Where the sequence's pages start in each page table.
  int32_t state = 0;        // Which running importance is the sequence's; see PagedKv::Keep.
  ReadRule read;            // Only a chain skims.
};

// An entry of a page table. Entries that no row of the step can see may have no home.
struct PageRef {
  int32_t id = 0;       // Names the page's summary, wherever its keys are.
  int32_t home = 0;     // A place in the device pool, or the complement of one in the host pool.
  uint32_t serial = 0;  // Never 0, and differs between pages that have had the same host place.

  LONGLEAF_SHARED bool on_device() const { return home >= 0; }
  LONGLEAF_SHARED int32_t host_place() const { return ~home; }
};

struct PageTableEdit {
  int32_t entry = 0;
  PageRef page;
};

// Page `index` of a segment's sequence has become full.
struct FilledPage {
  int32_t segment = 0;
  int32_t index = 0;
};

// The arrays are in device memory and never move. A captured step is replayed with other contents,
// so only what Key covers may shape a launch. Rows past the last segment's are padding.
struct Batch {
  const Row* rows = nullptr;
  const Segment* segments = nullptr;  // One for each row; those past the last have no rows.
  const PageRef* pages = nullptr;
  int row_count = 0;
  // True when every segment has at most kMaxTreeNodes rows, as in decoding and verification.
  bool short_segments = false;
  // Whether any segment does so in this pool.
  bool retrieves = true;
  bool skims = false;
  // Above the position of every row that retrieves.
  int retrieval_context = INT32_MAX;
  // Where the earliest of the long segments that retrieve ends. It shapes no launch.
  int least_chain_end = INT32_MAX;
  // Pages that this step's chains fill, and whose summaries PagedKv::Write is to make.
  const FilledPage* filled_pages = nullptr;
  int filled_count = 0;

  // Sets the flags and the context from the host's copy of the segments, for a pool with `rule`.
  void Survey(const AttentionRule& rule, std::span<const Segment> host_segments);
  uint64_t Key() const;
};

}  // namespace longleaf
