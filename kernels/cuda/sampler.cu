// A block samples a row. Greedy rows are read once and filtered ones two or three times, after
// which the work is on a short list of tokens.
#include <algorithm>

#include "base/check.h"
#include "base/status.h"
#include "kernels/cuda/sampler.h"
#include "kernels/cuda/token_pool.cuh"

namespace longleaf {
namespace {

// Probabilities are summed in fixed point, so that the order of a sum cannot matter.
constexpr float kMassUnit = 0x1p40F;
constexpr int kMaxVocabulary = 1 << 23;  // Keeps those sums within 64 bits.
constexpr float kMinGumbel = -3;         // Below every value of Gumbel.
constexpr int kTokensPerThread = 16;
constexpr int kMaxThreads = 768;  // More would leave each too few registers.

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

__device__ SamplerShared& Shared() { return Smem<SamplerShared>(); }
__device__ bool IsFirstThread() { return threadIdx.x == 0; }
__device__ uint64_t Mass(float weight) { return static_cast<uint64_t>(weight * kMassUnit); }

struct ByLogit {
  __device__ Standing operator()(int token, float logit) const { return StandingOf(token, logit); }
};

// A row's distribution at a temperature above 0. The best token has weight 1.
struct Distribution {
  float best;
  float sharpness;
  float cut = -FLT_MAX;  // The lowest logit that the filters leave.

  __device__ float LogWeight(float logit) const {
    return logit >= cut ? __fmul_rn(logit - best, sharpness) : -INFINITY;
  }
  __device__ float Weight(float logit) const { return __expf(LogWeight(logit)); }
  __device__ uint64_t TotalMass(const TokenPool& pool) const {
    return pool.Sum([&](int /*token*/, float logit) { return Mass(Weight(logit)); });
  }
  // Turns weights into probabilities.
  __device__ float Scale(const TokenPool& pool) const {
    return kMassUnit / static_cast<float>(TotalMass(pool));
  }
};

struct Normaliser {
  float best = 0;
  float log_total = 0;

  __device__ float Logprob(float logit) const {
    return logit == -INFINITY ? logit : logit - best - log_total;
  }
};

// Writes the top log-probabilities.
__device__ Normaliser Normalise(TokenPool pool, int count, Sampled& result) {
  const Standing own_best = pool.OwnBest(ByLogit());
  const Distribution raw{ScoreOf(pool.Floor(own_best, 1)), 1};
  const Normaliser normaliser{raw.best, -logf(raw.Scale(pool))};
  pool.TakeBest(own_best, count, ByLogit(), [&](int i, Standing standing) {
    if (!IsFirstThread()) return;
    result.top_tokens[i] = TokenOf(standing);
    result.top_logprobs[i] = normaliser.Logprob(ScoreOf(standing));
  });
  return normaliser;
}

__device__ void ApplyTopK(TokenPool& pool, Standing own_best, int top_k, Distribution& d) {
  const float floor = ScoreOf(pool.Floor(own_best, top_k));
  const auto reaches_floor = [&](int /*token*/, float logit) { return logit >= floor; };
  pool.Narrow(reaches_floor);
  d.cut = fmaxf(d.cut, pool.Threshold(top_k, reaches_floor));
}

__device__ void ApplyTopP(TokenPool& pool, float top_p, Distribution& d) {
  const uint64_t total = d.TotalMass(pool);
  const uint64_t target = Higher()(static_cast<uint64_t>(static_cast<double>(total) * top_p), 1);
  // All the tokens lighter than this together weigh less than what is cut off.
  const uint64_t least = (total - target) / pool.size();
  const auto mass = [&](int /*token*/, float logit) {
    const uint64_t own = Mass(d.Weight(logit));
    return own >= least ? own : 0;
  };
  pool.Narrow(mass);
  d.cut = pool.Threshold(target, mass);
}

__device__ void ApplyFilters(TokenPool& pool, Standing own_best, const SampleRow& row,
                             Distribution& d) {
  if (row.top_k > 0 && row.top_k < pool.size()) ApplyTopK(pool, own_best, row.top_k, d);
  if (row.top_p < 1) ApplyTopP(pool, row.top_p, d);
  if (row.min_p > 0) {
    d.cut = fmaxf(d.cut, fminf(d.best, d.best + row.temperature * logf(row.min_p)));
    pool.Narrow([&](int /*token*/, float logit) { return logit >= d.cut; });
  }
}

__device__ void SaveDistribution(const TokenPool& pool, const Distribution& d, float* to,
                                 int columns) {
  for (int i = threadIdx.x; i < columns; i += blockDim.x) to[i] = 0;
  const float scale = d.Scale(pool);  // Its barrier also orders the two rounds of writes.
  pool.ForEach([&](int token, float logit) { to[token] = d.Weight(logit) * scale; });
}

// The standing of log_weight + Gumbel, or kNobody where that is surely below `bar`. Gumbel is at
// most -log(Uniform), which spares almost all tokens the two precise logarithms.
__device__ Standing Perturb(uint64_t noise, int token, float log_weight, float bar) {
  if (log_weight == -INFINITY || log_weight + kMaxGumbel < bar) return kNobody;
  if (log_weight - __logf(Uniform(noise, token)) < bar) return kNobody;
  return StandingOf(token, log_weight + Gumbel(noise, token));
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
      if (IsFirstThread()) Shared().rejections[rejected_] = rejection;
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
__device__ void Draw(const float* logits, int size, const SampleRow& row, Tensor distributions,
                     Sampled& result) {
  TokenPool pool(logits, size, Shared().pool);
  const Standing own_best = pool.OwnBest(ByLogit());
  const Standing best = pool.Floor(own_best, 1);
  if (IsFirstThread()) result.draws[0] = TokenOf(best);
  const auto take = [&](int i, Standing standing) {
    if (IsFirstThread() && ScoreOf(standing) > -INFINITY) result.draws[i] = TokenOf(standing);
  };
  if (row.temperature == 0) {
    if (row.draws > 1) pool.TakeBest(own_best, row.draws, ByLogit(), take);
    return;
  }

  Distribution d{ScoreOf(best), fminf(1 / row.temperature, FLT_MAX)};
  if (d.best == -INFINITY) {
    if (row.save_to < 0) return;
    float* saved = distributions.Row<float>(row.save_to);
    for (int i = threadIdx.x; i < distributions.columns; i += blockDim.x) saved[i] = i == 0;
    return;
  }
  // No draw scores less than the `draws`-th best token does with the worst noise.
  const float bar = d.LogWeight(ScoreOf(pool.Floor(own_best, row.draws))) + kMinGumbel;
  ApplyFilters(pool, own_best, row, d);
  if (row.save_to >= 0) {
    SaveDistribution(pool, d, distributions.Row<float>(row.save_to), distributions.columns);
  }
  if (row.drafted_from >= 0) {
    Residual residual(d, d.Scale(pool), distributions.Row<float>(row.drafted_from),
                      distributions.columns);
    const int token = residual.Draw(pool, logits, row);
    if (IsFirstThread() && token >= 0) result.draws[0] = token;
    return;
  }
  const auto noisy = [&](int token, float logit) {
    return Perturb(row.noise, token, d.LogWeight(logit), bar);
  };
  pool.TakeBest(pool.OwnBest(noisy), row.draws, noisy, take);
}

__device__ void Edit(float* logits, const LogitEdit* edits, int count, float* originals) {
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const LogitEdit edit = edits[i];
    const float logit = originals[i] = logits[edit.token];
    logits[edit.token] =
        __fadd_rn(logit > 0 ? logit / edit.penalty : logit * edit.penalty, edit.bias);
  }
  __syncthreads();
}

__device__ void UndoEdits(float* logits, const LogitEdit* edits, int count,
                          const float* originals) {
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) logits[edits[i].token] = originals[i];
  __syncthreads();
}

// The first thread alone writes a result.
__device__ void Clear(Sampled& result) {
  for (int32_t& draw : result.draws) draw = -1;
  result.logprob = 0;
  for (int i = 0; i < kMaxTopLogprobs; ++i) {
    result.top_tokens[i] = -1;
    result.top_logprobs[i] = -INFINITY;
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    SampleKernel(Tensor all_logits, SampleBatch batch, float* all_originals) {
  const int size = all_logits.columns;
  float* originals = all_originals + int64_t{blockIdx.x} * size;
  for (int index = blockIdx.x; index < all_logits.rows; index += gridDim.x) {
    const SampleRow& row = batch.rows[index];
    float* logits = all_logits.Row<float>(index);
    Sampled& result = batch.results[index];
    if (IsFirstThread()) Clear(result);
    const bool scores = row.top_logprobs >= 0;
    Normaliser normaliser;
    if (scores) normaliser = Normalise({logits, size, Shared().pool}, row.top_logprobs, result);
    if (row.draws > 0) {
      if (row.edits > 0) Edit(logits, batch.edits + row.first_edit, row.edits, originals);
      Draw(logits, size, row, batch.distributions, result);
      if (row.edits > 0) UndoEdits(logits, batch.edits + row.first_edit, row.edits, originals);
    }
    if (scores && IsFirstThread()) {
      const int token = row.scored_token >= 0 ? row.scored_token : result.draws[0];
      if (token >= 0) result.logprob = normaliser.Logprob(Clean(logits[token]));
    }
  }
}

}  // namespace

absl::Status CudaSampler::Reserve(int rows, int vocabulary) {
  if (vocabulary > kMaxVocabulary) {
    return InvalidArgument("a vocabulary of ", vocabulary,
                           " tokens passes the CUDA sampler's limit of ", kMaxVocabulary,
                           "; use --device cpu");
  }
  RETURN_IF_ERROR(device_.AllowSmem(SampleKernel, sizeof(SamplerShared)));
  blocks_ = std::min(rows, device_.multiprocessors());
  vocabulary_ = vocabulary;
  originals_.reset();
  const int64_t bytes = int64_t{blocks_} * vocabulary * SizeOf(DType::kF32);
  ASSIGN_OR_RETURN(originals_, device_.Allocate(bytes, "the sampler"));
  return absl::OkStatus();
}

void CudaSampler::Queue(Tensor logits, const SampleBatch& batch) {
  if (logits.rows == 0) return;
  LONGLEAF_CHECK(blocks_ > 0 && logits.columns > 0 && logits.columns <= vocabulary_);
  const int threads =
      std::min(RoundUp(CeilDiv(logits.columns, kTokensPerThread), kWarpThreads), kMaxThreads);
  const LaunchShape shape{dim3(std::min(logits.rows, blocks_)), dim3(threads),
                          sizeof(SamplerShared), device_.stream()};
  device_.Check(
      Launch(SampleKernel, shape, logits, batch, reinterpret_cast<float*>(originals_.get())),
      "sampling");
}

}  // namespace longleaf
