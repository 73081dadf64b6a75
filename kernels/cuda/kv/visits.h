// Turns the rows' lists of blocks into a list of pages, each with the rows that want it, and keeps
// the books of the cache of host slices.
#pragma once

#include <algorithm>

#include "kernels/cuda/kv/selection.h"
#include "kernels/line_usage.h"

namespace longleaf::cuda_kv {

// All zeros is an empty cache.
struct SliceCache {
  struct Line {
    int32_t host_place;
    uint32_t serial;
    LineUsage usage;
  };
  struct Counters {
    uint32_t step;
    unsigned long long hits;  // The type that atomicAdd takes.
    unsigned long long misses;
  };

  std::byte* slices = nullptr;  // [slice][line]
  Line* lines = nullptr;        // [slice][line]
  int32_t* guesses = nullptr;   // [slice][host place]: the line that held it last.
  Counters* counters = nullptr;
};

// One slice that some rows have chosen. Unless it must be fetched, it has a visit for every
// kVisitMembers of their members, so that a block that all rows want holds nothing up.
inline constexpr int kVisitMembers = 64;
struct Visit {
  PageRef page;
  Range picks;   // In Visits::picks.
  int32_t line;  // In the cache, or negative.
  bool missed;
};

// A pick is an entry of a row's list: (row in the wave) * retrieve + (place in the list). Arrays
// but the first two have a run for each head of the wave, with room for all its picks.
struct Visits {
  int32_t* tallies = nullptr;  // [head][place in either pool]. Zeros between waves.
  int32_t* counts = nullptr;   // [head]
  Visit* visits = nullptr;
  int32_t* picks = nullptr;   // Grouped by visit.
  int32_t* ranks = nullptr;   // Of each pick within its visit.
  int32_t* missed = nullptr;  // Indices of visits.
};

// How many blocks a row has chosen, in a pool with `rule`.
LONGLEAF_SHARED inline int PickCount(const AttentionRule& rule, const Batch& batch, int row) {
  const Row& own = batch.rows[row];
  if (own.segment < 0 || !rule.For(batch.segments[own.segment].read).retrieves()) return 0;
  return std::min(rule.SealedBlocks(own.position), rule.retrieve);
}

// Lines that a step uses cannot be evicted until the next one begins.
cudaError_t BeginCacheStep(Queue queue, const SliceCache& cache);

// Gives the misses the least used lines, as far as those go. It copies nothing.
cudaError_t PlanVisits(Queue queue, const Store& store, const Selection& selection,
                       const SliceCache& cache, const Visits& visits, const Batch& batch,
                       int first_slice, const Wave& wave);

}  // namespace longleaf::cuda_kv
