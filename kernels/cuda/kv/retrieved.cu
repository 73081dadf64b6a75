#include "kernels/cuda/kv/flash.cuh"
#include "kernels/cuda/kv/retrieved.h"
#include "kernels/cuda/kv/tiles.cuh"

namespace longleaf::cuda_kv {
namespace {

constexpr int kResidentBlocks = 2;
constexpr int kJoinThreads = 128;
constexpr int kJoinChannels = 4;
constexpr int kVisitWarps = 4;
constexpr int kVisitThreads = kVisitWarps * kLanes;

// No other kernel attends to a chosen block, so its tiles may have the size of the usual block. A
// third buffer lets bf16 keys and values travel together, as int8 ones do with two.
template <class Format>
using VisitFlash = Flash<Ring<Format, 64, kVisitWarps, Format::kInt8 ? 2 : 3>>;

struct RetrievedParams {
  Store store;
  Retrieval retrieval;
  Partials partials;  // [head][pick][query head], within the wave.
  Batch batch;
  int first_slice;
  Wave wave;
  Tensor out;

  // Where a head of the wave starts, in the arrays that have an entry for each pick.
  __device__ int64_t Run(int wave_head) const {
    return int64_t{wave_head} * wave.rows.size() * store.rule.retrieve;
  }
};

// All keys of one slice.
struct SliceKeys {
  static constexpr bool kGathers = false;

  Range any;
  const std::byte* keys;
  const std::byte* values;

  __device__ static unsigned Run(unsigned key) { return key / kRunTokens; }
};

// By the whole block. Several loads are in flight for each thread, to cover the bus's latency.
__device__ __forceinline__ void CopySlice(uint4* to, const uint4* from, int size) {
  constexpr int kInFlight = 8;
  for (int first = Thread(); first < size; first += kInFlight * kVisitThreads) {
    uint4 chunks[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kVisitThreads < size) chunks[i] = from[first + i * kVisitThreads];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kVisitThreads < size) to[first + i * kVisitThreads] = chunks[i];
    }
  }
  __syncthreads();
}

// Returns where to read the slice. A miss is copied to its line. Without one it is read in place,
// or staged if it will be read more than once.
__device__ __forceinline__ const std::byte* Fetch(const RetrievedParams& params, const Visit& visit,
                                                  int slice, bool read_once) {
  const Store& store = params.store;
  if (visit.page.on_device()) return store.DeviceSlice(visit.page.home, slice);
  const std::byte* on_host = store.HostSlice(visit.page.host_place(), slice);
  if (visit.line < 0 && read_once) return on_host;
  const int64_t line = int64_t{slice} * store.capacity.cache_lines + visit.line;
  std::byte* copy = visit.line < 0 ? params.retrieval.staging + blockIdx.x * store.SliceBytes()
                                   : params.retrieval.cache.slices + line * store.SliceBytes();
  if (visit.missed) {
    CopySlice(reinterpret_cast<uint4*>(copy), reinterpret_cast<const uint4*>(on_host),
              static_cast<int>(store.SliceBytes() / kChunkBytes));
  }
  return copy;
}

template <class Format>
__device__ __forceinline__ void RunVisit(const RetrievedParams& params, int wave_head,
                                         const Visit& visit) {
  using Flash = VisitFlash<Format>;
  static_assert(Flash::kMembers == kVisitMembers);
  const Store& store = params.store;
  const int head = params.wave.heads.begin + wave_head;
  const int group = store.group_heads;
  const int members = visit.picks.size() * group;
  const int32_t* picks = params.retrieval.visits.picks + params.Run(wave_head) + visit.picks.begin;
  const Bf16* queries = store.FarQueries(params.first_slice, head);
  const std::byte* slice =
      Fetch(params, visit, params.first_slice + head, members <= Flash::kMembers);
  const Range keys = {0, store.rule.block};

  for (int first = 0; first < members; first += Flash::kMembers) {
    const int count = min(members - first, Flash::kMembers);
    Flash flash(Smem<typename Flash::Shared>(), count, store.score_scale);
    flash.LoadQueries([&](int member) {
      const int row =
          params.wave.rows.begin + picks[(first + member) / group] / store.rule.retrieve;
      return queries + int64_t{row * group + (first + member) % group} * Format::kHead;
    });
    flash.Fold(SliceKeys{keys, slice, slice + store.PlaneBytes()},
               [&](int /*member*/) { return keys; });
    flash.StorePartials(params.partials, [&](int member) {
      return (params.Run(wave_head) + picks[(first + member) / group]) * group +
             (first + member) % group;
    });
  }
}

// The wave's visits, head after head, are dealt round the blocks.
template <class Format>
__global__ void __launch_bounds__(kVisitThreads, kResidentBlocks)
    VisitKernel(RetrievedParams params) {
  const Visits& visits = params.retrieval.visits;
  int index = static_cast<int>(blockIdx.x);
  for (int head = 0; head < params.wave.heads.size(); index -= visits.counts[head++]) {
    for (; index < visits.counts[head]; index += static_cast<int>(gridDim.x)) {
      const Visit visit = visits.visits[params.Run(head) + index];
      RunVisit<Format>(params, head, visit);
    }
  }
}

// A block takes one row and KV head of the wave.
__global__ void __launch_bounds__(kJoinThreads) JoinKernel(RetrievedParams params) {
  const Store& store = params.store;
  if (blockIdx.x == 0 && blockIdx.y == 0 && Thread() == 0) {
    const SliceCache::Counters& counters = *params.retrieval.cache.counters;
    *params.retrieval.fetches = {static_cast<int64_t>(counters.hits),
                                 static_cast<int64_t>(counters.misses)};
  }
  const int row = params.wave.rows.begin + static_cast<int>(blockIdx.x);
  const int head = params.wave.heads.begin + static_cast<int>(blockIdx.y);
  const int count = PickCount(store.rule, params.batch, row);
  if (count == 0) return;

  const int width = store.group_heads * store.head_size;
  const int64_t first_pick =
      params.Run(static_cast<int>(blockIdx.y)) + int64_t{blockIdx.x} * store.rule.retrieve;
  float* log_sums = store.LogSums(params.first_slice, head) + row * store.group_heads;
  for (int first = 0; first < width; first += kJoinThreads * kJoinChannels) {
    const int column = first + Thread() * kJoinChannels;
    const int query_head = column / store.head_size;
    const int channel = column % store.head_size;
    Total<kJoinChannels> total;
    if (column < width) {
      auto& result = *reinterpret_cast<Total<kJoinChannels>::Result*>(params.out.Row<Bf16>(row) +
                                                                      head * width + column);
      const auto [first_pair, second_pair] = result.pairs;
      total = {{Low(first_pair), High(first_pair), Low(second_pair), High(second_pair)},
               {log_sums[query_head], 1}};
      total.Add<8>(params.partials, first_pick * store.group_heads + query_head, count,
                   store.group_heads, store.head_size, channel);
      result = total.Normalised();
    }
    __syncwarp();  // A query head's threads, all in one warp, have read its log-sum.
    if (column < width && channel == 0) log_sums[query_head] = total.weight.LogSum();
  }
}

struct Variant {
  void (*kernel)(RetrievedParams);
  size_t smem;
};

Variant VariantFor(PlaneFormat format) {
  return WithFormat(format, []<class Format>(std::type_identity<Format>) {
    return Variant{VisitKernel<Format>, sizeof(typename VisitFlash<Format>::Shared)};
  });
}

cudaError_t RunWave(Queue queue, const RetrievedParams& params) {
  const Retrieval& retrieval = params.retrieval;
  if (const cudaError_t error =
          PlanVisits(queue, params.store, retrieval.selection, retrieval.cache, retrieval.visits,
                     params.batch, params.first_slice, params.wave)) {
    return error;
  }
  const Variant variant = VariantFor(params.store.Format());
  const dim3 resident = Grid(StagingSlices(queue.multiprocessors));
  if (const cudaError_t error =
          Launch(variant.kernel, {resident, kVisitThreads, variant.smem, queue.stream}, params)) {
    return error;
  }
  const dim3 pairs = Grid(params.wave.rows.size(), params.wave.heads.size());
  return Launch(JoinKernel, {pairs, kJoinThreads, 0, queue.stream}, params);
}

}  // namespace

cudaError_t SetUpRetrieved(PlaneFormat format) {
  const Variant variant = VariantFor(format);
  return cudaFuncSetAttribute(variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              static_cast<int>(variant.smem));
}

int StagingSlices(int multiprocessors) { return kResidentBlocks * multiprocessors; }

cudaError_t AttendRetrieved(Queue queue, const Store& store, const Retrieval& retrieval,
                            Scratch scratch, const Batch& batch, const AttentionLayer& layer,
                            Tensor out) {
  return ForEachWave(batch.row_count, layer.heads, retrieval.wave_room, [&](const Wave& wave) {
    return RunWave(queue, {store, retrieval, Partials(scratch, store.head_size), batch,
                           layer.first_slice, wave, out});
  });
}

}  // namespace longleaf::cuda_kv
