#include <cmath>

#include "kernels/cuda/kv/index.h"
#include "kernels/cuda/kv/selection.h"
#include "kernels/cuda/kv/top_k.cuh"

namespace longleaf::cuda_kv {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kScoreThreads = kScoreWarps * kLanes;
constexpr int kTileProbes = 16;
constexpr int kWarpBlocks = 32;

// A selector makes probes of a row's far queries. Tensor cores take the dot product of each probe
// with each block's summary, and the selector pools those into one score for the block:
//   Probes(store)                  how many a row has
//   Chunk(store, queries, p, c)    probe p of a KV head's queries, from channel c of the summary
//                                  (BySketch has its own ScoreTile instead)
//   Pool(store, dots, stride, n)   by a block of threads; leaves the scores over probe 0's dots

// The dots of a row's only probe are its scores.
struct ByOneProbe {
  __host__ __device__ static int Probes(const Store& /*store*/) { return 1; }
  __device__ static void Pool(const Store& /*store*/, float* /*dots*/, int64_t /*stride*/,
                              int /*blocks*/) {}
};

struct ByRepresentatives : ByOneProbe {
  __device__ static uint4 Chunk(const Store& store, const Bf16* queries, int probe, int channel) {
    return ChunkAt(queries + int64_t{probe} * store.summary_width + channel);
  }
};

// Each query head is a probe, and votes through a softmax over the blocks.
struct ByEachHead {
  __host__ __device__ static int Probes(const Store& store) { return store.group_heads; }

  __device__ static void Pool(const Store& store, float* dots, int64_t stride, int blocks) {
    for (int head = Warp(); head < store.group_heads; head += TopK::kThreads / kLanes) {
      Softmax(dots + head * stride, blocks, store.score_scale);
    }
    __syncthreads();
    for (int block = Thread(); block < blocks; block += TopK::kThreads) {
      float sum = 0;
      for (int head = 0; head < store.group_heads; ++head) sum += dots[head * stride + block];
      dots[block] = sum;
    }
    __syncthreads();
  }

  // By a warp, in place.
  __device__ static void Softmax(float* dots, int count, float scale) {
    float top = -INFINITY;
#pragma unroll 8
    for (int i = Lane(); i < count; i += kLanes) top = fmaxf(top, dots[i]);
    top = MaxOverLanes(top, kLanes);
    const auto weight = [&](int i) { return Exp2(__fmul_rn(dots[i] - top, scale)); };
    float sum = 0;
#pragma unroll 8
    for (int i = Lane(); i < count; i += kLanes) sum += weight(i);
    const float inverse = 1 / SumOverLanes(sum, kLanes);
#pragma unroll 8
    for (int i = Lane(); i < count; i += kLanes) dots[i] = weight(i) * inverse;
  }
};

// A summary is the lowest keys and then the highest, so a probe is the negative part of a query
// and then the positive part.
struct ByBounds : ByEachHead {
  __device__ static uint4 Chunk(const Store& store, const Bf16* queries, int probe, int channel) {
    const bool highest = channel >= store.head_size;
    const uint4 query =
        ChunkAt(queries + int64_t{probe} * store.head_size + (channel & (store.head_size - 1)));
    const auto part = [&](uint32_t pair) {
      const uint32_t negative = (pair >> 15 & 0x10001) * 0xFFFF;
      return pair & (highest ? ~negative : negative);
    };
    return {part(query.x), part(query.y), part(query.z), part(query.w)};
  }
};

template <int kHead>
struct BySketch : ByEachHead {};

// Blocks are laid out as (row, head) within the wave.
struct SelectParams {
  Store store;
  Selection selection;
  Batch batch;
  int first_slice;
  Wave wave;
  float* dots;  // [head][row][probe][block], within the wave; with an index, rows come first.

  __device__ int RowIndex() const { return wave.rows.begin + static_cast<int>(blockIdx.x); }
  __device__ int Head() const { return wave.heads.begin + static_cast<int>(blockIdx.y); }
  __device__ float* Dots(int probes) const {
    const int64_t pair = store.rule.indexed() ? blockIdx.x * gridDim.y + blockIdx.y
                                              : blockIdx.y * gridDim.x + blockIdx.x;
    return dots + pair * probes * selection.max_blocks;
  }
};

// One warp's dots of up to 16 probes with up to 32 blocks. `dots` starts at the first probe.
template <class Selector>
__device__ __forceinline__ void ScoreTile(Selector /*selector*/, const SelectParams& params,
                                          const PageRef* summary_pages, Range probes, Range blocks,
                                          float* dots) {
  const Store& store = params.store;
  const Bf16* queries = store.FarQueries(params.first_slice, params.Head());
  const int upper = min(probes.begin + Lane() / 4, probes.end - 1);
  const int lower = min(upper + 8, probes.end - 1);
  const Bf16* summaries[kWarpBlocks / 8];
#pragma unroll
  for (int i = 0; i < kWarpBlocks / 8; ++i) {
    const int block = min(blocks.begin + 8 * i + Lane() / 4, blocks.end - 1);
    summaries[i] = store.Summary(summary_pages[block].id, params.first_slice + params.Head());
  }
  float sums[kWarpBlocks / 8][4] = {};
#pragma unroll 2
  for (int first = 0; first < store.summary_width; first += kDotChannels) {
    const int channel = first + Lane() % 4 * kChunk;
    const uint4 upper_chunk = Selector::Chunk(store, queries, upper, channel);
    const uint4 lower_chunk = Selector::Chunk(store, queries, lower, channel);
#pragma unroll
    for (int i = 0; i < kWarpBlocks / 8; ++i) {
      AddDots(sums[i], upper_chunk, lower_chunk, ChunkAt(summaries[i] + channel));
    }
  }
#pragma unroll
  for (int i = 0; i < kWarpBlocks / 2; ++i) {
    const int probe = Lane() / 4 + i % 4 / 2 * 8;
    const int block = blocks.begin + i / 4 * 8 + Lane() % 4 * 2 + i % 2;
    if (probe < probes.size() && block < blocks.end) {
      dots[int64_t{probe} * params.selection.max_blocks + block] = sums[i / 4][i % 4];
    }
  }
}

// Eight of a query's kept channels, or zeros past the last.
template <int kHead>
__device__ __forceinline__ uint4 KeptChunk(const Bf16* query, int first) {
  constexpr SketchLayout kLayout{kHead};
  if (first >= kLayout.channels()) return {};
  const auto pair = [&](int c) {
    return *reinterpret_cast<const uint32_t*>(query + kLayout.Channel(first + c));
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// A word of codes as eight numbers, each plus SketchLayout::kCodeOffset.
__device__ __forceinline__ uint4 Decode(uint32_t codes) {
  const auto pair = [&](int i) {
    return (codes >> 4 * i & 0x000F000F) | SketchLayout::kCodeBase * 0x10001;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Here the columns of a product are eight keys of one block, and the block scores as its best.
template <int kHead>
__device__ __forceinline__ void ScoreTile(BySketch<kHead> /*selector*/, const SelectParams& params,
                                          const PageRef* summary_pages, Range probes, Range blocks,
                                          float* dots) {
  constexpr SketchLayout kLayout{kHead};
  constexpr int kSteps = CeilDiv(kLayout.channels(), kDotChannels);
  const Store& store = params.store;
  const Bf16* queries = store.FarQueries(params.first_slice, params.Head());
  uint4 chunks[2][kSteps];
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    const int probe = min(probes.begin + i % 2 * 8 + Lane() / 4, probes.end - 1);
    chunks[i % 2][i / 2] =
        KeptChunk<kHead>(queries + int64_t{probe} * kHead, (i / 2 * 4 + Lane() % 4) * kChunk);
  }
  // Lanes past a key's last word read that word again, and meet the probes' zeros.
  const auto multiply = [&](float(&sums)[4], auto column) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      AddDots(sums, chunks[0][step], chunks[1][step],
              column(min(step * 4 + Lane() % 4, kLayout.key_words() - 1)));
    }
  };
  float offsets[4] = {};
  multiply(offsets, [](int /*word*/) { return Decode(0); });

  for (int block = blocks.begin; block < blocks.end; ++block) {
    const Bf16* sketch = store.Summary(summary_pages[block].id, params.first_slice + params.Head());
    const auto* codes = reinterpret_cast<const uint32_t*>(sketch + kLayout.header_numbers());
    float bases[4] = {};
    multiply(bases, [&](int word) { return ChunkAt(sketch + word * kChunk); });
    float best[2] = {-INFINITY, -INFINITY};
#pragma unroll 4
    for (int key = 0; key < store.rule.block; key += 8) {
      float sums[4] = {};
      multiply(sums, [&](int word) {
        return Decode(codes[(key + Lane() / 4) * kLayout.key_words() + word]);
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) best[i / 2] = fmaxf(best[i / 2], sums[i]);
    }
    const float step = __bfloat162float(sketch[kLayout.step_index()]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = MaxOverLanes(best[half], 4) - offsets[2 * half];
      const int probe = 8 * half + Lane() / 4;
      if (Lane() % 4 == 0 && probe < probes.size()) {
        dots[int64_t{probe} * params.selection.max_blocks + block] =
            __fmaf_rn(top, step, bases[2 * half]);
      }
    }
  }
}

LONGLEAF_SHARED int TileRows(int probes) { return probes < kTileProbes ? kTileProbes / probes : 1; }

// Neighbouring rows of a segment share their reads of the summaries: the first one's threads work
// for them all. The grid's third dimension shares out the blocks.
template <class Selector>
__global__ void __launch_bounds__(kScoreThreads, 4) ScoreKernel(SelectParams params) {
  const AttentionRule& rule = params.store.rule;
  const int row = params.RowIndex();
  if (params.batch.rows[row].segment < 0) return;
  const Segment segment = params.batch.segments[params.batch.rows[row].segment];
  const int probes = Selector::Probes(params.store);
  if ((row - max(segment.first_row, params.wave.rows.begin)) % TileRows(probes) != 0) return;
  const int end_row =
      min(row + TileRows(probes), min(segment.first_row + segment.rows, params.wave.rows.end));
  int sealed = 0;
  for (int other = row; other < end_row; ++other) {
    sealed = max(sealed, rule.SealedBlocks(params.batch.rows[other].position));
  }
  if (sealed <= rule.retrieve) return;

  const PageRef* summary_pages =
      params.batch.pages + segment.first_entry + rule.sinks / rule.block + rule.SummaryLag();
  for (int block = (static_cast<int>(blockIdx.z) * kScoreWarps + Warp()) * kWarpBlocks;
       block < sealed; block += static_cast<int>(gridDim.z) * kScoreWarps * kWarpBlocks) {
    for (int probe = row * probes; probe < end_row * probes; probe += kTileProbes) {
      ScoreTile(Selector(), params, summary_pages,
                {probe, min(probe + kTileProbes, end_row * probes)},
                {block, min(block + kWarpBlocks, sealed)},
                params.Dots(probes) + int64_t{probe - row * probes} * params.selection.max_blocks);
    }
  }
}

// Orders as the score does, with both zeros equal.
__device__ __forceinline__ uint32_t OrderedBits(float score) {
  const uint32_t bits = __float_as_uint(__fadd_rn(score, 0));
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

template <class Selector>
__global__ void __launch_bounds__(TopK::kThreads) ChooseKernel(SelectParams params) {
  const AttentionRule& rule = params.store.rule;
  const Row row = params.batch.rows[params.RowIndex()];
  int32_t* list = params.selection.List(params.RowIndex(), params.Head());
  const int sealed = row.segment < 0 ? 0 : rule.SealedBlocks(row.position);
  if (sealed <= rule.retrieve) {
    for (int i = Thread(); i < rule.retrieve; i += TopK::kThreads) list[i] = i < sealed ? i : -1;
    return;
  }
  float* scores = params.Dots(Selector::Probes(params.store));
  Selector::Pool(params.store, scores, params.selection.max_blocks, sealed);
  Smem<TopK>().Choose(
      sealed, rule.retrieve, [&](int block) { return OrderedBits(scores[block]); },
      [&](int order, int block) { list[order] = block; });
}

template <class Selector>
cudaError_t Choose(Queue queue, const SelectParams& params) {
  const dim3 grid = Grid(params.wave.rows.size(), params.wave.heads.size());
  return Launch(ChooseKernel<Selector>, {grid, TopK::kThreads, sizeof(TopK), queue.stream}, params);
}

template <class Selector>
cudaError_t SelectWave(Queue queue, const SelectParams& params) {
  const int rows = params.wave.rows.size();
  const int heads = params.wave.heads.size();
  const int tiles = heads * CeilDiv(rows, TileRows(Selector::Probes(params.store)));
  const int shares = min(CeilDiv(params.selection.max_blocks, kScoreWarps * kWarpBlocks),
                         CeilDiv(4 * queue.multiprocessors, tiles));
  if (const cudaError_t error =
          Launch(ScoreKernel<Selector>, {Grid(rows, heads, shares), kScoreThreads, 0, queue.stream},
                 params)) {
    return error;
  }
  return Choose<Selector>(queue, params);
}

// The one place that lists the selectors that summarize.
template <class Use>
auto WithSelector(const Store& store, Use use) {
  if (store.rule.selector == Selector::kSketch) {
    return store.head_size == 64 ? use(BySketch<64>()) : use(BySketch<128>());
  }
  return store.rule.selector == Selector::kBounds ? use(ByBounds()) : use(ByRepresentatives());
}

}  // namespace

int64_t SelectionScratch(const Store& store, const Selection& selection) {
  if (store.rule.indexed()) return selection.max_blocks;
  return int64_t{selection.max_blocks} *
         WithSelector(store, [&](auto selector) { return selector.Probes(store); });
}

cudaError_t SelectBlocks(Queue queue, const Store& store, const Selection& selection,
                         Scratch scratch, const Batch& batch, const Layer& layer) {
  const int64_t room = scratch.size / SelectionScratch(store, selection);
  if (store.rule.indexed()) {  // The heads share their keys, so waves cut only the rows.
    return ForEachWave(batch.row_count, 1, room / layer.heads, [&](Wave wave) {
      wave.heads = {0, layer.heads};
      if (const cudaError_t error = ScoreByIndex(queue, store, batch, layer,
                                                 {scratch.data, wave.rows, selection.max_blocks})) {
        return error;
      }
      return Choose<ByOneProbe>(queue,
                                {store, selection, batch, layer.first_slice, wave, scratch.data});
    });
  }
  return ForEachWave(batch.row_count, layer.heads, room, [&](const Wave& wave) {
    const SelectParams params = {store, selection, batch, layer.first_slice, wave, scratch.data};
    return WithSelector(
        store, [&](auto selector) { return SelectWave<decltype(selector)>(queue, params); });
  });
}

}  // namespace longleaf::cuda_kv
