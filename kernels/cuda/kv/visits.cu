#include "kernels/cuda/kv/top_k.cuh"
#include "kernels/cuda/kv/visits.h"

namespace longleaf::cuda_kv {
namespace {

constexpr int kThreads = TopK::kThreads;

struct VisitParams {
  Store store;
  Selection selection;
  SliceCache cache;
  Visits visits;
  Batch batch;
  int first_slice;
  Wave wave;
};

struct VisitSmem {
  TopK top_k;
  int picks;
  int visits;
  int hits;
  int misses;
};

// One block's work on one KV head: a counting sort of its picks by page. Atomics decide the order
// of visits and of their picks, on which no result depends.
class VisitPlanner {
 public:
  __device__ VisitPlanner(const VisitParams& params, VisitSmem& smem)
      : params_(params),
        capacity_(params.store.capacity),
        smem_(smem),
        head_(params.wave.heads.begin + static_cast<int>(blockIdx.x)),
        pick_count_(params.wave.rows.size() * params.selection.retrieve),
        run_(int64_t{blockIdx.x} * pick_count_),
        step_(params.cache.counters->step) {}

  __device__ void Run() {
    const Visits& all = params_.visits;
    if (Thread() == 0) smem_.picks = smem_.visits = smem_.hits = smem_.misses = 0;
    ForEachPick(
        [&](int pick, PageRef page) { all.ranks[run_ + pick] = atomicAdd(&Tally(page), 1); });
    ForEachPick([&](int pick, PageRef page) {
      if (all.ranks[run_ + pick] == 0) AddVisits(page);
    });
    ForEachPick([&](int pick, PageRef page) {
      all.picks[run_ + Tally(page) + all.ranks[run_ + pick]] = pick;
    });
    for (int i = Thread(); i < smem_.visits; i += kThreads) Tally(all.visits[run_ + i].page) = 0;
    if (smem_.misses > 0 && capacity_.cache_lines > 0) Evict();
    if (Thread() == 0) {
      all.counts[blockIdx.x] = smem_.visits;
      atomicAdd(&params_.cache.counters->hits, static_cast<unsigned long long>(smem_.hits));
      atomicAdd(&params_.cache.counters->misses, static_cast<unsigned long long>(smem_.misses));
    }
  }

 private:
  // Ends with a barrier.
  template <class Use>
  __device__ void ForEachPick(Use use) const {
    const AttentionRule& rule = params_.store.rule;
    const Batch& batch = params_.batch;
    for (int pick = Thread(); pick < pick_count_; pick += kThreads) {
      const int row = params_.wave.rows.begin + pick / rule.retrieve;
      if (pick % rule.retrieve >= PickCount(rule, batch, row)) continue;
      const int block = params_.selection.List(row, head_)[pick % rule.retrieve];
      const int first_entry = batch.segments[batch.rows[row].segment].first_entry;
      use(pick, batch.pages[first_entry + rule.sinks / rule.block + block]);
    }
    __syncthreads();
  }

  // First how many picks want the page, then where they start.
  __device__ int32_t& Tally(PageRef page) const {
    const int64_t places = int64_t{capacity_.device_pages} + capacity_.host_pages;
    return params_.visits.tallies[blockIdx.x * places + capacity_.host_pages + page.home];
  }
  __device__ int64_t Slice() const { return params_.first_slice + head_; }
  __device__ SliceCache::Line& Line(int line) const {
    return params_.cache.lines[Slice() * capacity_.cache_lines + line];
  }
  __device__ int32_t& Guess(PageRef page) const {
    return params_.cache.guesses[Slice() * capacity_.host_pages + page.host_place()];
  }

  // The line that holds a host page's slice, now marked as used, or -1.
  __device__ int LookUp(PageRef page) const {
    if (capacity_.cache_lines == 0) return -1;
    SliceCache::Line& line = Line(Guess(page));
    if (line.serial != page.serial || line.host_place != page.host_place()) return -1;
    if (line.usage.step != step_) {
      atomicAdd(&smem_.hits, 1);
      line.usage.Use(step_);
    }
    return Guess(page);
  }

  __device__ void AddVisits(PageRef page) const {
    const int count = Tally(page);
    const int first = Tally(page) = atomicAdd(&smem_.picks, count);
    const int line = page.on_device() ? -1 : LookUp(page);
    const bool missed = !page.on_device() && line < 0;
    const int size = missed ? count : max(1, kVisitMembers / params_.store.group_heads);
    int index = atomicAdd(&smem_.visits, CeilDiv(count, size));
    if (missed) params_.visits.missed[run_ + atomicAdd(&smem_.misses, 1)] = index;
    for (int pick = first; pick < first + count; pick += size) {
      const Range picks = {pick, min(pick + size, first + count)};
      params_.visits.visits[run_ + index++] = {page, picks, line, missed};
    }
  }

  __device__ void Evict() const {
    // A count's bits order as the count does. Zero marks a line in use.
    const auto idleness = [&](int line) {
      const LineUsage usage = Line(line).usage;
      return usage.step == step_ ? 0 : ~__float_as_uint(usage.CountAt(step_));
    };
    smem_.top_k.Choose(capacity_.cache_lines, min(smem_.misses, capacity_.cache_lines), idleness,
                       [&](int order, int line) {
                         if (idleness(line) == 0) return;
                         Visit& visit =
                             params_.visits.visits[run_ + params_.visits.missed[run_ + order]];
                         visit.line = Guess(visit.page) = line;
                         Line(line) = {visit.page.host_place(), visit.page.serial, {step_, 1}};
                       });
  }

  const VisitParams& params_;
  const KvCapacity& capacity_;
  VisitSmem& smem_;
  const int head_;
  const int pick_count_;
  const int64_t run_;
  const uint32_t step_;
};

__global__ void __launch_bounds__(kThreads, 1) VisitsKernel(VisitParams params) {
  VisitPlanner(params, Smem<VisitSmem>()).Run();
}

__global__ void StepKernel(SliceCache::Counters* counters) { ++counters->step; }

}  // namespace

cudaError_t BeginCacheStep(Queue queue, const SliceCache& cache) {
  return Launch(StepKernel, {1, 1, 0, queue.stream}, cache.counters);
}

cudaError_t PlanVisits(Queue queue, const Store& store, const Selection& selection,
                       const SliceCache& cache, const Visits& visits, const Batch& batch,
                       int first_slice, const Wave& wave) {
  return Launch(VisitsKernel, {Grid(wave.heads.size()), kThreads, sizeof(VisitSmem), queue.stream},
                VisitParams{store, selection, cache, visits, batch, first_slice, wave});
}

}  // namespace longleaf::cuda_kv
