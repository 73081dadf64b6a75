// The steps that take a row's tokens to its result, each by a whole block. None depends on whether
// the pool is the whole row or a list of the tokens that matter.
#pragma once

#include "kernels/cuda/token_pool.cuh"
#include "kernels/sampling.h"

namespace longleaf {

// Probabilities are summed in fixed point, so that the order of a sum cannot matter.
inline constexpr float kMassUnit = 0x1p40F;
inline constexpr float kMinGumbel = -3;      // Below every value of Gumbel.
inline constexpr int kSamplerThreads = 768;  // More would leave each too few registers.

// One rejection in Sequoia's rule: R = max(R - D, 0) * scale, where D = q * draft_scale + uniform.
struct Rejection {
  float draft_scale;
  float uniform;
  float scale;

  __device__ float Draft(float q) const { return fmaf(q, draft_scale, uniform); }
};

struct SamplerShared {
  TokenPool::Shared pool;
  Rejection rejections[kMaxDraws];
};

__device__ inline SamplerShared& Shared() { return Smem<SamplerShared>(); }
__device__ inline uint64_t Mass(float weight) { return static_cast<uint64_t>(weight * kMassUnit); }

struct ByLogit {
  __device__ Standing operator()(int token, float logit) const { return StandingOf(token, logit); }
};

// A row's distribution at a temperature above 0. The best token has weight 1. The explicit
// roundings, here and below, keep the compiler from fusing differently in each kernel.
struct Distribution {
  __device__ Distribution(float best, float temperature)
      : best(best), sharpness(fminf(1 / temperature, FLT_MAX)) {}

  __device__ float LogWeight(float logit) const {
    return logit >= cut ? __fmul_rn(logit - best, sharpness) : -INFINITY;
  }
  __device__ float Weight(float logit) const { return __expf(LogWeight(logit)); }
  __device__ uint64_t TotalMass(const TokenPool& pool) const {
    return pool.Sum([&](int /*token*/, float logit) { return Mass(Weight(logit)); });
  }
  // Turns weights into probabilities.
  __device__ static float Scale(uint64_t total_mass) {
    return kMassUnit / static_cast<float>(total_mass);
  }

  float best;
  float sharpness;
  float cut = -FLT_MAX;  // The lowest logit that the filters leave.
};

struct Normaliser {
  Normaliser() = default;
  __device__ Normaliser(float best, uint64_t total_mass)
      : best(best), log_total(-logf(Distribution::Scale(total_mass))) {}

  __device__ float Logprob(float logit) const {
    return logit == -INFINITY ? logit : logit - best - log_total;
  }

  float best = 0;
  float log_total = 0;
};

// The first thread alone writes a result.
__device__ inline void ClearResult(Sampled& result) {
  if (threadIdx.x != 0) return;
  for (int32_t& draw : result.draws) draw = -1;
  result.logprob = 0;
  for (int i = 0; i < kMaxTopLogprobs; ++i) {
    result.top_tokens[i] = -1;
    result.top_logprobs[i] = -INFINITY;
  }
}

__device__ inline void WriteTopLogprobs(TokenPool pool, Standing own_best, int count,
                                        const Normaliser& normaliser, Sampled& result) {
  pool.TakeBest(own_best, count, ByLogit(), [&](int i, Standing standing) {
    if (threadIdx.x != 0) return;
    result.top_tokens[i] = TokenOf(standing);
    result.top_logprobs[i] = normaliser.Logprob(ScoreOf(standing));
  });
}

// Comes after the draws.
__device__ inline void WriteLogprob(const float* logits, const SampleRow& row,
                                    const Normaliser& normaliser, Sampled& result) {
  if (threadIdx.x != 0) return;
  const int token = row.scored_token >= 0 ? row.scored_token : result.draws[0];
  if (token >= 0) result.logprob = normaliser.Logprob(Clean(logits[token]));
}

__device__ inline float Edited(float logit, const LogitEdit& edit) {
  return __fadd_rn(logit > 0 ? logit / edit.penalty : logit * edit.penalty, edit.bias);
}

// Copies some of a row's logits, with its mask and its edits applied.
__device__ inline void CopyAndEdit(const float* from, Range tokens, const SampleRow& row,
                                   const SampleBatch& batch, float* to) {
  const MaskWord* mask = row.mask >= 0 ? batch.masks + row.mask : nullptr;
  ForEachInRow(from + tokens.begin, tokens.size(), [&](int i, float logit) {
    const int token = tokens.begin + i;
    to[token] = mask == nullptr || Allows(mask, token) ? logit : -INFINITY;
  });
  __syncthreads();
  for (int i = threadIdx.x; i < row.edits; i += blockDim.x) {
    const LogitEdit edit = batch.edits[row.first_edit + i];
    if (edit.token < tokens.begin || edit.token >= tokens.end) continue;
    to[edit.token] = Edited(to[edit.token], edit);
  }
  __syncthreads();
}

__device__ inline bool HasTopK(const SampleRow& row, int vocabulary) {
  return row.top_k > 0 && row.top_k < vocabulary;
}

// No token below this is both among the top k and possible.
__device__ inline float TopKFloor(const TokenPool& pool, Standing own_best, int top_k) {
  return fmaxf(ScoreOf(pool.Floor(own_best, top_k)), -FLT_MAX);
}

__device__ inline void ApplyTopK(TokenPool& pool, Standing own_best, int top_k, Distribution& d) {
  const float floor = TopKFloor(pool, own_best, top_k);
  pool.Narrow([&](int /*token*/, float logit) { return logit >= floor; });
  if (pool.count() < top_k) return;
  // Without a floor, impossible tokens may be needed to make up the count.
  const auto counts = [&](int /*token*/, float logit) { return fmaxf(logit, -FLT_MAX) >= floor; };
  d.cut = fmaxf(d.cut, pool.Threshold(top_k, counts));
}

// The mass that top-p must keep.
__device__ inline uint64_t TopPTarget(uint64_t total_mass, float top_p) {
  return Higher()(static_cast<uint64_t>(static_cast<double>(total_mass) * top_p), 1);
}

__device__ inline void ApplyTopP(TokenPool& pool, float top_p, Distribution& d) {
  const uint64_t total = d.TotalMass(pool);
  const uint64_t target = TopPTarget(total, top_p);
  // The tokens below this floor together weigh no more than what is cut off.
  constexpr float kMargin = 0.01F;
  const uint64_t cut_per_token = (total - target) / pool.size();
  const float floor = logf(static_cast<float>(cut_per_token) / kMassUnit) - kMargin;
  const auto reaches_floor = [&](int /*token*/, float logit) {
    return d.LogWeight(logit) >= floor;
  };
  pool.Narrow(reaches_floor);
  d.cut = pool.Threshold(target, [&](int token, float logit) {
    return reaches_floor(token, logit) ? Mass(d.Weight(logit)) : 0;
  });
}

__device__ inline float MinPCut(const SampleRow& row, float best) {
  if (row.min_p <= 0) return -FLT_MAX;
  return fmaxf(fminf(best, fmaf(row.temperature, logf(row.min_p), best)), -FLT_MAX);
}

__device__ inline void SaveDistribution(const TokenPool& pool, const Distribution& d, float* to,
                                        int columns) {
  for (int i = threadIdx.x; i < columns; i += blockDim.x) to[i] = 0;
  // The sum's barrier also orders the two rounds of writes.
  const float scale = Distribution::Scale(d.TotalMass(pool));
  pool.ForEach([&](int token, float logit) { to[token] = d.Weight(logit) * scale; });
}

// No draw scores less than the `draws`-th best token does with the worst noise.
__device__ inline float LowestDraw(const TokenPool& pool, Standing own_best, int draws,
                                   const Distribution& unfiltered) {
  return unfiltered.LogWeight(ScoreOf(pool.Floor(own_best, draws))) + kMinGumbel;
}

// The standing of log_weight + Gumbel, or kNobody where that is surely below `bar`. Gumbel is at
// most -log(Uniform), which spares almost all tokens the two precise logarithms.
__device__ inline Standing Perturb(uint64_t noise, int token, float log_weight, float bar) {
  if (log_weight == -INFINITY || log_weight + kMaxGumbel < bar) return kNobody;
  if (log_weight - __logf(Uniform(noise, token)) < bar) return kNobody;
  return StandingOf(token, __fadd_rn(log_weight, Gumbel(noise, token)));
}

// Sequoia's rule. R is never stored: a token's value follows from p, q and the rejections so far.
class Residual {
 public:
  __device__ Residual(const Distribution& p, float p_scale, const float* q, int q_size)
      : p_(p), p_scale_(p_scale), q_(q), q_size_(q_size) {}

  // Negative if rounding has left nothing to draw from.
  __device__ int Draw(const TokenPool& pool, const float* logits, const SampleRow& row) {
    float undrafted = 0;
    for (; rejected_ < row.child_count; ++rejected_) {
      const int child = row.children[rejected_];
      if (rejected_ == 1) undrafted = UndraftedMass(row);
      Rejection rejection = Renormalise(row, undrafted, pool.size());
      const float r = child < pool.size() ? R(child, Clean(logits[child])) : 0;
      if (Uniform(row.noise, pool.size() + rejected_) * rejection.Draft(Q(child)) < r) return child;
      const uint64_t left = pool.Sum([&](int token, float logit) {
        return Mass(fmaxf(R(token, logit) - rejection.Draft(Q(token)), 0));
      });
      // R and D were equal, so only rounding rejected the child.
      if (left == 0) return r > 0 ? child : -1;
      rejection.scale = kMassUnit / static_cast<float>(left);
      if (threadIdx.x == 0) Shared().rejections[rejected_] = rejection;
      __syncthreads();
    }
    const float bar = kMinGumbel - logf(static_cast<float>(pool.size()));
    const Standing own_best = pool.OwnBest([&](int token, float logit) {
      const float r = R(token, logit);
      return r > 0 ? Perturb(row.noise, token, logf(r), bar) : kNobody;
    });
    return TokenOf(pool.Floor(own_best, 1));
  }

 private:
  __device__ float Q(int token) const { return token < q_size_ ? q_[token] : 0; }

  // A rejected child's R is 0 and stays so, so its D need not be cleared.
  __device__ float R(int token, float logit) const {
    float r = __fmul_rn(p_.Weight(logit), p_scale_);
#pragma unroll 1
    for (int i = 0; i < rejected_ && r > 0; ++i) {
      const Rejection& rejection = Shared().rejections[i];
      r = __fmul_rn(fmaxf(r - rejection.Draft(Q(token)), 0), rejection.scale);
    }
    return r;
  }

  // Summed directly: 1 minus the children's share would cancel when they hold nearly all.
  __device__ float UndraftedMass(const SampleRow& row) const {
    float sum = 0;
    ForEachInRow(q_, q_size_, [&](int token, float q) {
#pragma unroll 1
      for (int i = 0; i < row.child_count && q > 0; ++i) q = row.children[i] == token ? 0 : q;
      sum += q;
    });
    return BlockReduce(sum, Plus(), 0.0F, Shared().pool.reduce);
  }

  // D, without the rejected children.
  __device__ Rejection Renormalise(const SampleRow& row, float undrafted, int vocabulary) const {
    if (rejected_ == 0) return {.draft_scale = 1};
    float left = undrafted;
    for (int i = rejected_; i < row.child_count; ++i) left += Q(row.children[i]);
    if (left >= FLT_MIN) return {.draft_scale = 1 / left};
    return {.uniform = 1 / static_cast<float>(max(vocabulary - rejected_, 1))};
  }

  const Distribution p_;
  const float p_scale_;
  const float* q_;
  const int q_size_;
  int rejected_ = 0;
};

// Writes the draws. The first starts as the best token, for a row that has nothing to draw from.
// `own_best` is this thread's in the whole row, and `apply_top_p` takes ApplyTopP's arguments.
template <class TopP>
__device__ void Draw(TokenPool pool, Standing own_best, const float* logits, const SampleRow& row,
                     TopP apply_top_p, Tensor distributions, Sampled& result) {
  const Standing best = pool.Floor(own_best, 1);
  if (threadIdx.x == 0) result.draws[0] = TokenOf(best);
  const auto take = [&](int i, Standing standing) {
    if (threadIdx.x == 0 && ScoreOf(standing) > -INFINITY) result.draws[i] = TokenOf(standing);
  };
  if (row.temperature == 0) {
    if (row.draws > 1) pool.TakeBest(own_best, row.draws, ByLogit(), take);
    return;
  }

  Distribution d(ScoreOf(best), row.temperature);
  if (d.best == -INFINITY) {
    if (row.save_to < 0) return;
    float* saved = distributions.Row<float>(row.save_to);
    for (int i = threadIdx.x; i < distributions.columns; i += blockDim.x) saved[i] = i == 0;
    return;
  }
  const float bar = LowestDraw(pool, own_best, row.draws, d);
  if (HasTopK(row, pool.size())) ApplyTopK(pool, own_best, row.top_k, d);
  if (row.top_p < 1) apply_top_p(pool, row.top_p, d);
  if (row.min_p > 0) {
    d.cut = fmaxf(d.cut, MinPCut(row, d.best));
    pool.Narrow([&](int /*token*/, float logit) { return logit >= d.cut; });
  }
  if (row.save_to >= 0) {
    SaveDistribution(pool, d, distributions.Row<float>(row.save_to), distributions.columns);
  }
  if (row.drafted_from >= 0) {
    Residual residual(d, Distribution::Scale(d.TotalMass(pool)),
                      distributions.Row<float>(row.drafted_from), distributions.columns);
    const int token = residual.Draw(pool, logits, row);
    if (threadIdx.x == 0 && token >= 0) result.draws[0] = token;
    return;
  }
  const auto noisy = [&](int token, float logit) {
    return Perturb(row.noise, token, d.LogWeight(logit), bar);
  };
  pool.TakeBest(pool.OwnBest(noisy), row.draws, noisy, take);
}

}  // namespace longleaf
