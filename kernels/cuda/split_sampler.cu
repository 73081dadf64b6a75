// Each block takes a split of a row, in three launches that each need the whole of the last:
//
// 1. BestKernel applies the mask and the edits, and finds the best logits.
// 2. MassKernel sums probabilities, for log-probabilities and top-p.
// 3. ShortlistKernel lists the tokens that can still matter. The last block to finish then takes
//    the one-block sampler's steps over that list, or over the whole row if the list overflowed.
//
// Blocks combine only maxima and sums of integers, so no bit depends on the number of splits.
#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/sampling_steps.cuh"
#include "kernels/cuda/split_sampler.h"

namespace longleaf {
namespace {

// What a block reads with one load by each thread. Splits are whole tiles.
constexpr int kTileTokens = 4 * kSamplerThreads;
constexpr int kMinTiles = 8;
constexpr int kMinSplits = 4;
// Top-p's histogram is of log-weights. Its bins reach past the least Mass, which is e^-27.7.
constexpr float kBinsPerNat = 64;
constexpr int kNoBin = Histogram::kBins;

// CUDA's atomics do not take uint64_t, which is unsigned long.
using Atomic64 = unsigned long long;

struct Shortlist {
  // Adds the tokens of `pool` that pass `keep`.
  template <class Keep>
  __device__ void AddIf(const TokenPool& pool, Keep keep) {
    bool full = false;
    pool.ForEach([&](int token, float logit) {
      if (!full && keep(token, logit)) full = !Add(token, logit);
    });
  }
  __device__ bool Add(int token, float logit) {
    const int place = atomicAdd(&count, 1);
    if (place < TokenPool::kMaxListed) entries[place] = {token, logit};
    return place < TokenPool::kMaxListed;
  }

  int count;
  TokenPool::Entry entries[TokenPool::kMaxListed];
};

// What the blocks of a row gather. Between steps all is zero but the lists' entries.
struct Tally {
  // By thread: the best that it would have found in a block that read the whole row.
  Atomic64 raw_bests[kSamplerThreads];
  Atomic64 bests[kSamplerThreads];  // After the edits.
  Atomic64 raw_mass;
  Atomic64 masses[Histogram::kBins];
  unsigned arrivals;
  Shortlist for_logprobs;
  Shortlist for_draws;
};

struct Arguments {
  Tensor logits;
  Tensor edited;
  SampleBatch batch;
  Tally* tallies;
};

// This block's part of its row.
struct Split {
  __device__ explicit Split(const Arguments& arguments)
      : row(arguments.batch.rows[blockIdx.y]),
        tally(arguments.tallies[blockIdx.y]),
        raw(arguments.logits.Row<float>(blockIdx.y)),
        logits(row.edits > 0 || row.mask >= 0 ? arguments.edited.Row<float>(blockIdx.y) : raw),
        vocabulary(arguments.logits.columns) {}

  __device__ Range tokens() const {
    const unsigned tiles = CeilDiv(vocabulary, kTileTokens);
    const int first = tiles * blockIdx.x / gridDim.x;
    const int end = tiles * (blockIdx.x + 1) / gridDim.x;
    return {first * kTileTokens, min(end * kTileTokens, vocabulary)};
  }
  __device__ TokenPool Pool(const float* from) const { return {from, tokens(), Shared().pool}; }
  // The whole row, narrowed to what all its blocks have listed.
  __device__ TokenPool Merge(const float* from, const Shortlist& list) const {
    TokenPool pool(from, {0, vocabulary}, Shared().pool);
    pool.Adopt(list.entries, __ldcg(&list.count));
    return pool;
  }

  // Top-p after top-k needs only the list.
  __device__ bool NeedsHistogram() const {
    return row.draws > 0 && row.temperature != 0 && row.top_p < 1 && !HasTopK(row, vocabulary);
  }

  const SampleRow& row;
  Tally& tally;
  float* const raw;
  float* const logits;  // What is drawn from.
  const int vocabulary;
};

// Never falls as the logit does.
__device__ int BinOf(float log_weight) {
  return static_cast<int>(fminf(-log_weight * kBinsPerNat, Histogram::kBins - 1));
}

__global__ void __launch_bounds__(kSamplerThreads) BestKernel(Arguments arguments) {
  LaunchDependents();
  const Split split(arguments);
  if (split.row.top_logprobs >= 0) {
    atomicMax(&split.tally.raw_bests[threadIdx.x], split.Pool(split.raw).OwnBest(ByLogit()));
  }
  if (split.row.draws > 0) {
    if (split.logits != split.raw) {
      CopyAndEdit(split.raw, split.tokens(), split.row, arguments.batch, split.logits);
    }
    atomicMax(&split.tally.bests[threadIdx.x], split.Pool(split.logits).OwnBest(ByLogit()));
  }
}

__global__ void __launch_bounds__(kSamplerThreads) MassKernel(Arguments arguments) {
  LaunchDependents();
  WaitForPriorKernel();
  const Split split(arguments);
  Tally& tally = split.tally;
  if (split.row.top_logprobs >= 0) {
    const TokenPool pool = split.Pool(split.raw);
    const Distribution raw(ScoreOf(pool.Floor(tally.raw_bests[threadIdx.x], 1)), 1);
    const uint64_t mass = raw.TotalMass(pool);
    if (threadIdx.x == 0) atomicAdd(&tally.raw_mass, mass);
  }
  if (split.NeedsHistogram()) {
    const TokenPool pool = split.Pool(split.logits);
    const Distribution d(ScoreOf(pool.Floor(tally.bests[threadIdx.x], 1)), split.row.temperature);
    Histogram& histogram = Shared().pool.histogram;
    histogram.Clear();
    pool.ForEach([&](int /*token*/, float logit) {
      histogram.Add(BinOf(d.LogWeight(logit)), Mass(d.Weight(logit)));
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < Histogram::kBins; bin += blockDim.x) {
      if (const uint64_t mass = histogram.Get(bin)) atomicAdd(&tally.masses[bin], mass);
    }
  }
}

// Lists what TakeBest needs beyond `own_best`.
__device__ void ListBest(const TokenPool& pool, Standing own_best, int count, Shortlist& list) {
  if (count <= 1) return;
  const Standing floor = pool.Floor(own_best, count);
  list.AddIf(pool, [&](int token, float logit) { return StandingOf(token, logit) >= floor; });
}

// Top-p keeps all tokens in the bins before this one, and none in those after it.
__device__ Histogram::Crossing FindTopPBin(const Split& split) {
  TokenPool::Shared& shared = Shared().pool;
  uint64_t total = 0;
  for (int bin = threadIdx.x; bin < Histogram::kBins; bin += blockDim.x) {
    shared.histogram.Set(bin, split.tally.masses[bin]);
    total += shared.histogram.Get(bin);
  }
  total = BlockReduce(total, Plus(), uint64_t{0}, shared.reduce);
  return shared.histogram.Find(TopPTarget(total, split.row.top_p));
}

// Lists what Draw needs, and returns where top-p cuts, if it does so without top-k.
__device__ Histogram::Crossing ListForDraws(const Split& split, Standing own_best) {
  const SampleRow& row = split.row;
  Shortlist& list = split.tally.for_draws;
  TokenPool pool = split.Pool(split.logits);
  Histogram::Crossing crossing = {kNoBin};
  if (row.temperature == 0) {
    ListBest(pool, own_best, row.draws, list);
    return crossing;
  }
  if (HasTopK(row, split.vocabulary)) {
    const float floor = TopKFloor(pool, own_best, row.top_k);
    list.AddIf(pool, [&](int /*token*/, float logit) { return logit >= floor; });
    return crossing;
  }

  const Distribution d(ScoreOf(pool.Floor(own_best, 1)), row.temperature);
  if (d.best == -INFINITY) return crossing;
  if (split.NeedsHistogram()) {
    crossing = FindTopPBin(split);
    list.AddIf(pool, [&](int /*token*/, float logit) {
      return BinOf(d.LogWeight(logit)) == crossing.bin;
    });
  }
  const float min_p_cut = MinPCut(row, d.best);
  const auto surely_stays = [&](int /*token*/, float logit) {
    return logit >= min_p_cut && BinOf(d.LogWeight(logit)) < crossing.bin;
  };
  if (row.save_to >= 0 || row.drafted_from >= 0) {
    list.AddIf(pool, surely_stays);
    return crossing;
  }

  // Of the tokens that stay, only this split's own draws can be the row's.
  const float bar = LowestDraw(pool, own_best, row.draws, d);
  const auto noisy = [&](int token, float logit) {
    return surely_stays(token, logit) ? Perturb(row.noise, token, d.LogWeight(logit), bar)
                                      : kNobody;
  };
  int drawn = -1;
  pool.TakeBest(pool.OwnBest(noisy), row.draws, noisy, [&](unsigned i, Standing standing) {
    if (threadIdx.x == i) drawn = TokenOf(standing);
  });
  if (drawn >= 0) list.Add(drawn, Clean(split.logits[drawn]));
  return crossing;
}

__device__ void Reset(const Split& split) {
  Tally& tally = split.tally;
  __syncthreads();
  tally.raw_bests[threadIdx.x] = tally.bests[threadIdx.x] = kNobody;
  if (threadIdx.x == 0) tally.raw_mass = tally.for_logprobs.count = tally.for_draws.count = 0;
  if (!split.NeedsHistogram()) return;
  for (int bin = threadIdx.x; bin < Histogram::kBins; bin += blockDim.x) tally.masses[bin] = 0;
}

__global__ void __launch_bounds__(kSamplerThreads) ShortlistKernel(Arguments arguments) {
  WaitForPriorKernel();
  const Split split(arguments);
  const SampleRow& row = split.row;
  Tally& tally = split.tally;
  const Standing raw_best = tally.raw_bests[threadIdx.x];
  const Standing own_best = tally.bests[threadIdx.x];
  ListBest(split.Pool(split.raw), raw_best, row.top_logprobs, tally.for_logprobs);
  Histogram::Crossing crossing = {kNoBin};
  if (row.draws > 0) crossing = ListForDraws(split, own_best);
  if (!ArrivesLast(&tally.arrivals, gridDim.x)) return;

  Sampled& result = arguments.batch.results[blockIdx.y];
  ClearResult(result);
  if (row.draws > 0) {
    const auto top_p = [&](TokenPool& pool, float p, Distribution& d) {
      if (crossing.bin == kNoBin) return ApplyTopP(pool, p, d);
      d.cut = pool.Threshold(crossing.left, [&](int /*token*/, float logit) {
        return BinOf(d.LogWeight(logit)) == crossing.bin ? Mass(d.Weight(logit)) : 0;
      });
    };
    Draw(split.Merge(split.logits, tally.for_draws), own_best, split.logits, row, top_p,
         arguments.batch.distributions, result);
  }
  if (row.top_logprobs >= 0) {
    const TokenPool pool = split.Merge(split.raw, tally.for_logprobs);
    const Normaliser normaliser(ScoreOf(pool.Floor(raw_best, 1)), tally.raw_mass);
    WriteTopLogprobs(pool, raw_best, row.top_logprobs, normaliser, result);
    WriteLogprob(split.raw, row, normaliser, result);
  }
  Reset(split);
}

bool IsLong(int vocabulary) { return vocabulary >= kMinTiles * kTileTokens; }

}  // namespace

absl::Status SplitSampler::Reserve(int rows, int vocabulary) {
  if (!IsLong(vocabulary)) return absl::OkStatus();
  for (const auto kernel : {BestKernel, MassKernel, ShortlistKernel}) {
    RETURN_IF_ERROR(device_.AllowSmem(kernel, sizeof(SamplerShared)));
  }
  max_rows_ = std::min(rows, CeilDiv(device_.multiprocessors(), kMinSplits));
  tallies_.reset();
  ASSIGN_OR_RETURN(tallies_,
                   device_.AllocateCounters(max_rows_ * sizeof(Tally) / sizeof(unsigned)));
  return absl::OkStatus();
}

bool SplitSampler::Takes(Tensor logits) const {
  return logits.rows <= max_rows_ && IsLong(logits.columns);
}

void SplitSampler::Queue(Tensor logits, const SampleBatch& batch, Tensor scratch) {
  const int splits =
      std::min(device_.multiprocessors() / logits.rows, CeilDiv(logits.columns, kTileTokens));
  const Arguments arguments{logits, scratch, batch, reinterpret_cast<Tally*>(tallies_.get())};
  LaunchShape shape{dim3(splits, logits.rows), dim3(kSamplerThreads), sizeof(SamplerShared),
                    device_.stream()};
  device_.Check(Launch(BestKernel, shape, arguments), "finding the best logits");
  shape.dependent = device_.hopper();
  device_.Check(Launch(MassKernel, shape, arguments), "summing probabilities");
  device_.Check(Launch(ShortlistKernel, shape, arguments), "sampling");
}

}  // namespace longleaf
