#include "kernels/cuda/kv/attention.h"
#include "kernels/cuda/kv/flash.cuh"

namespace longleaf::cuda_kv {
namespace {

constexpr int kMergeThreads = 128;

// What an H100's multiprocessor holds of either width. Where fewer fit, the rest start late.
constexpr int kResidentBlocks = 2;

template <class Tiles, bool kWide>
using TaskFlash = Flash<Tiles, TaskMembers(kWide) / (kFlashWarps * kMmaRows)>;

struct AttendParams {
  Store store;
  Plan plan;
  Partials partials;
  float* parking;
  Batch batch;
  int first_slice;
  int heads;
  Tensor out;
};

// The keys of one part that a row may see.
class Part {
 public:
  __device__ __forceinline__ Part(const AttentionRule& rule, const SegmentPlan& plan, int index)
      : rule_(rule),
        index_(index),
        split_(far() ? Range() : Splits(rule).Keys(plan.first_split + index - FarParts(rule))) {}

  __device__ __forceinline__ bool far() const { return index_ < FarParts(rule_); }
  // Neither end falls as the position grows.
  __device__ __forceinline__ Range Visible(int position) const {
    const int edge = rule_.WindowEdge(position);
    if (!far()) return {max(split_.begin, edge), min(split_.end, position + 1)};
    if (index_ == 0) return {0, min(rule_.sinks, edge)};
    return {rule_.sinks + rule_.SealedBlocks(position) * rule_.block, edge};
  }

 private:
  const AttentionRule& rule_;
  int index_;
  Range split_;
};

// The index of the set bit that has `rank` set bits below it.
__device__ __forceinline__ int NthSetBit(uint64_t bits, int rank) {
  int index = 0;
#pragma unroll
  for (int step = 32; step > 0; step /= 2) {
    if (__popcll(bits & ((uint64_t{1} << (index + step)) - 1)) <= rank) index += step;
  }
  return index;
}

// A sequence's keys by position, as one task sees them. No tree is long enough for a wide task.
template <class Tiles, bool kWide>
struct PagedKeys {
  Range any;
  Range all;
  const std::byte* keys;
  const std::byte* values;
  PageLayout layout;
  const PageRef* table;
  int committed;
  uint64_t ancestors;

  __device__ __forceinline__ bool InOrderBelow(int key) const {
    return kWide || ancestors == 0 || key <= committed;
  }
  __device__ __forceinline__ TokenPlace Find(int key) const {
    return layout.Find(
        {Tiles::kHead, Tiles::kInt8}, table,
        InOrderBelow(key + 1) ? key : committed + NthSetBit(ancestors, key - committed));
  }
};

// Where a block is in its work. The accumulators leave no registers for this, so it lives in shared
// memory, where one thread moves it on.
template <class Tiles, bool kWide>
struct Cursor {
  Task task;
  int head;  // Negative when no task is left.
  int members;
  int part;
  int parts_seen;  // That have keys, this one included.
  PagedKeys<Tiles, kWide> keys;
  const Bf16* queries;  // Null if those already loaded will do.

  __device__ __forceinline__ void TakeTask(const AttendParams& params, int ticket) {
    const int index = ticket / params.heads;
    head = index < params.plan.counters->tasks[kWide] ? ticket % params.heads : -1;
    if (head < 0) return;
    task = params.plan.tasks[kWide][index];
    members = task.members.size();
    part = task.parts.begin - 1;
    parts_seen = 0;
    NextPart(params);
  }

  // Moves to the next part that has keys, or to the end.
  __device__ __forceinline__ void NextPart(const AttendParams& params) {
    const Store& store = params.store;
    while (++part < task.parts.end) {
      const Part next(store.rule, task.plan, part);
      const Range lowest = next.Visible(task.lowest);
      const Range highest = next.Visible(task.highest);
      if (lowest.begin >= highest.end) continue;
      const int slice = params.first_slice + head;
      keys = {.any = {lowest.begin, highest.end},
              .all = {highest.begin, lowest.end},
              .keys = next.far() ? store.FarKeys(slice) : store.NearKeys(slice),
              .values = store.Values(slice),
              .layout = store.Layout(),
              .table = params.batch.pages + task.first_entry,
              .committed = task.committed,
              .ancestors = task.ancestors};
      queries = nullptr;
      if (++parts_seen > 1 && !store.rule.moves_far_keys()) return;
      queries = (next.far() ? store.FarQueries(params.first_slice, head)
                            : store.NearQueries(params.first_slice, head)) +
                int64_t{task.members.begin} * store.head_size;
      return;
    }
  }
};

template <class Tiles, bool kWide>
struct AttendSmem {
  typename TaskFlash<Tiles, kWide>::Shared flash;
  Cursor<Tiles, kWide> cursor;
};

__device__ __forceinline__ int64_t PartialIndex(const AttendParams& params, const SegmentPlan& plan,
                                                int row, int part, int query_head) {
  const int64_t slot = plan.first_slot + row * plan.parts + part;
  return slot * params.heads * params.store.group_heads + query_head;
}

template <class Change>
__device__ __forceinline__ void ByOneThread(Change change) {
  __syncthreads();
  if (Thread() == 0) change();
  __syncthreads();
}

// Adds the cursor's part to what `flash` holds.
template <class Tiles, bool kWide>
__device__ __forceinline__ void FoldPart(const AttendParams& params, AttendSmem<Tiles, kWide>& smem,
                                         TaskFlash<Tiles, kWide>& flash) {
  const Cursor<Tiles, kWide>& cursor = smem.cursor;
  if (const Bf16* queries = cursor.queries) {
    flash.LoadQueries([&](int member) { return queries + member * Tiles::kHead; });
  }
  if (Thread() < TaskMembers(kWide)) {
    const int member = cursor.task.members.begin + min(Thread(), cursor.members - 1);
    const int position = params.batch.rows[member / params.store.group_heads].position;
    smem.flash.visible[Thread()] =
        Part(params.store.rule, cursor.task.plan, cursor.part).Visible(position);
  }
  float* spot = params.parking + size_t{blockIdx.x} * TaskFlash<Tiles, kWide>::kParkedFloats;
  if (cursor.parts_seen > 1) flash.Park(spot);
  flash.Clear();
  flash.Fold(cursor.keys);
  if (cursor.parts_seen > 1) flash.JoinParked(spot);
}

template <class Tiles, bool kWide>
__device__ __forceinline__ void RunTask(const AttendParams& params,
                                        AttendSmem<Tiles, kWide>& smem) {
  const Store& store = params.store;
  Cursor<Tiles, kWide>& cursor = smem.cursor;
  const Task& task = cursor.task;
  TaskFlash<Tiles, kWide> flash(smem.flash, cursor.members, store.score_scale);
  while (cursor.part < task.parts.end) {
    FoldPart(params, smem, flash);
    ByOneThread([&] { cursor.NextPart(params); });
  }

  const auto row = [&](int member) { return (task.members.begin + member) / store.group_heads; };
  const auto query_head = [&](int member) {
    return cursor.head * store.group_heads + (task.members.begin + member) % store.group_heads;
  };
  if (task.plan.spread) {
    flash.StorePartials(params.partials, [&](int member) {
      return PartialIndex(params, task.plan, row(member), task.parts.begin, query_head(member));
    });
    return;
  }
  float* log_sums = store.rule.retrieves()
                        ? store.LogSums(params.first_slice, cursor.head) + task.members.begin
                        : nullptr;
  flash.StoreResults(log_sums, [&](int member) {
    return params.out.Row<Bf16>(row(member)) + query_head(member) * Tiles::kHead;
  });
}

// Resident blocks take tasks until none is left, so the grid need not know the lengths.
template <class Tiles, bool kWide>
__global__ void __launch_bounds__(kFlashThreads, kResidentBlocks)
    AttendKernel(AttendParams params) {
  auto& smem = Smem<AttendSmem<Tiles, kWide>>();
  ByOneThread([&] { smem.cursor.TakeTask(params, static_cast<int>(blockIdx.x)); });
  while (smem.cursor.head >= 0) {
    RunTask(params, smem);
    ByOneThread([&] {
      PlanCounters& counters = *params.plan.counters;
      // Each task ends with one turn, so the count wraps to 0 with the last.
      const unsigned taken =
          atomicInc(&counters.taken[kWide], counters.tasks[kWide] * params.heads - 1);
      smem.cursor.TakeTask(params, static_cast<int>(gridDim.x + taken));
    });
  }
}

// Joins the partials of spread segments.
__global__ void __launch_bounds__(kMergeThreads) MergeKernel(AttendParams params) {
  const Store& store = params.store;
  const int row = static_cast<int>(blockIdx.x);
  const int segment = params.batch.rows[row].segment;
  if (segment < 0) return;
  const SegmentPlan plan = params.plan.segments[segment];
  if (!plan.spread) return;

  const int query_heads = params.heads * store.group_heads;
  for (int column = static_cast<int>(blockIdx.y * kMergeThreads + threadIdx.x) * Total::kChannels;
       column < query_heads * store.head_size;
       column += static_cast<int>(gridDim.y) * kMergeThreads * Total::kChannels) {
    const int query_head = column / store.head_size;
    const int channel = column % store.head_size;
    Total total;
    total.Add(params.partials, PartialIndex(params, plan, row, 0, query_head), plan.parts,
              query_heads, store.head_size, channel);
    *reinterpret_cast<uint2*>(params.out.Row<Bf16>(row) + column) = total.Normalised();
    if (store.rule.retrieves() && channel == 0) {
      float* log_sums = store.LogSums(params.first_slice, query_head / store.group_heads);
      log_sums[row * store.group_heads + query_head % store.group_heads] = total.weight.LogSum();
    }
  }
}

struct Variant {
  void (*kernel)(AttendParams);
  size_t smem;
};

template <bool kWide>
Variant VariantFor(PlaneFormat format) {
  return WithTiles(format, []<class Tiles>(std::type_identity<Tiles>) {
    return Variant{AttendKernel<Tiles, kWide>, sizeof(AttendSmem<Tiles, kWide>)};
  });
}

}  // namespace

cudaError_t SetUpAttention(PlaneFormat format) {
  for (const Variant variant : {VariantFor<false>(format), VariantFor<true>(format)}) {
    if (const cudaError_t error =
            cudaFuncSetAttribute(variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(variant.smem))) {
      return error;
    }
  }
  return cudaSuccess;
}

int64_t ParkingSize(PlaneFormat format, int multiprocessors) {
  return WithTiles(format, [&]<class Tiles>(std::type_identity<Tiles>) {
    return int64_t{kResidentBlocks} * multiprocessors * TaskFlash<Tiles, true>::kParkedFloats;
  });
}

cudaError_t AttendPlanned(Queue queue, const Store& store, const Plan& plan, Scratch scratch,
                          float* parking, const Batch& batch, const AttentionLayer& layer,
                          Tensor out) {
  const AttendParams params = {store,       plan,  Partials(scratch, store.head_size),
                               parking,     batch, layer.first_slice,
                               layer.heads, out};
  const auto launch = [&](Variant variant) {
    const dim3 grid = Grid(int64_t{kResidentBlocks} * queue.multiprocessors);
    return Launch(variant.kernel, {grid, kFlashThreads, variant.smem, queue.stream}, params);
  };
  if (!batch.short_segments) {
    if (const cudaError_t error = launch(VariantFor<true>(store.Format()))) return error;
  }
  if (const cudaError_t error = launch(VariantFor<false>(store.Format()))) return error;
  if (NeverSpreads(store.rule)) return cudaSuccess;

  // With many rows few are spread, and a block for each is enough.
  const int threads = layer.heads * store.group_heads * store.head_size / Total::kChannels;
  const int row_blocks =
      min(CeilDiv(threads, kMergeThreads), CeilDiv(16 * queue.multiprocessors, batch.row_count));
  return Launch(MergeKernel, {Grid(batch.row_count, row_blocks), kMergeThreads, 0, queue.stream},
                params);
}

}  // namespace longleaf::cuda_kv
