#include "kernels/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace longleaf {
namespace {

double Sum(std::span<const float> values) {
  return std::reduce(values.begin(), values.end(), 0.0, std::plus<double>());
}

// Most masks allow nearly all tokens or nearly none, so most words are full or empty.
void ApplyMask(const MaskWord* mask, std::span<float> logits) {
  const size_t whole = logits.size() / kMaskWordBits;
  for (size_t word = 0; word < whole; ++word) {
    float* const run = &logits[word * kMaskWordBits];
    if (mask[word] == 0) {
      std::fill_n(run, kMaskWordBits, -INFINITY);
      continue;
    }
    for (MaskWord banned = ~mask[word]; banned != 0; banned &= banned - 1) {
      run[std::countr_zero(banned)] = -INFINITY;
    }
  }
  for (size_t token = whole * kMaskWordBits; token < logits.size(); ++token) {
    if (!Allows(mask, token)) logits[token] = -INFINITY;
  }
}

}  // namespace

void RowSampler::Sample(std::span<const float> logits, const SampleBatch& batch, int row) {
  const SampleRow& request = batch.rows[row];
  Sampled& result = batch.results[row];
  std::ranges::fill(result.draws, -1);
  if (request.draws > 0) {
    const auto edited = Edit(logits, batch, request);
    const std::span draws(result.draws, std::min<size_t>(request.draws, logits.size()));
    const int count = static_cast<int>(logits.size());
    const float peak = request.temperature > 0 ? device_.kernels.peak(edited.data(), count) : NAN;
    if (!std::isfinite(peak)) {
      device_.FindBest(edited, draws);
      for (int32_t& draw : draws.subspan(1)) draw = edited[draw] > -INFINITY ? draw : -1;
    } else {
      Filter(edited, peak, request);
      if (request.drafted_from >= 0) {
        draws[0] = DrawFromResidual(request, batch.distributions.Row<float>(request.drafted_from));
      } else {
        Draw(request.noise, draws);
      }
      if (request.save_to >= 0) {
        Normalise();
        float* saved = batch.distributions.Row<float>(request.save_to);
        std::fill(std::ranges::copy(weights_, saved).out, saved + batch.distributions.columns, 0.F);
      }
    }
  }
  if (request.top_logprobs >= 0) Score(logits, request, result);
}

std::span<const float> RowSampler::Edit(std::span<const float> logits, const SampleBatch& batch,
                                        const SampleRow& request) {
  if (request.edits == 0 && request.mask < 0) return logits;
  edited_.assign(logits.begin(), logits.end());
  if (request.mask >= 0) ApplyMask(batch.masks + request.mask, edited_);
  for (const LogitEdit& edit : std::span(batch.edits + request.first_edit, request.edits)) {
    float& logit = edited_[edit.token];
    logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.bias;
  }
  return edited_;
}

void RowSampler::Filter(std::span<const float> logits, float peak, const SampleRow& request) {
  const int count = static_cast<int>(logits.size());
  weights_.resize(count);
  // The cap keeps 0 * scale a number at the tiniest temperatures.
  const float scale = std::min(kLog2E / request.temperature, 1e38F);
  device_.kernels.exponentiate(logits.data(), peak, scale, count, weights_.data());

  float bar = -INFINITY;
  if (request.top_k > 0 && request.top_k < count) bar = TopKBar(logits, request.top_k);
  if (request.top_p < 1) bar = TopPBar(logits, bar, request.top_p);
  for (int i = 0; i < count; ++i) {
    weights_[i] = (logits[i] >= bar) & (weights_[i] >= request.min_p) ? weights_[i] : 0;
  }
}

float RowSampler::TopKBar(std::span<const float> logits, int k) {
  if (k <= 128) {
    tokens_.resize(k);
    device_.FindBest(logits, tokens_);
    return std::max(-INFINITY, logits[tokens_.back()]);
  }
  scratch_.resize(logits.size());
  std::ranges::transform(logits, scratch_.begin(), [](float x) { return std::max(-INFINITY, x); });
  std::ranges::nth_element(scratch_, scratch_.begin() + k - 1, std::greater());
  return scratch_[k - 1];
}

float RowSampler::TopPBar(std::span<const float> logits, float bar, float top_p) {
  const int count = static_cast<int>(logits.size());
  scratch_.resize(count);
  for (int i = 0; i < count; ++i) scratch_[i] = logits[i] >= bar ? weights_[i] : 0;
  const double total = Sum(scratch_);

  // Tokens this light hold less than 1 - top_p all together, so they need no sorting.
  const auto light = static_cast<float>(total * (1 - top_p) / count / 2);
  tokens_.clear();
  for (int i = 0; (i = device_.kernels.find_above(scratch_.data(), i, count, light)) < count; ++i) {
    tokens_.push_back(i);
  }
  // The nucleus is mostly small, so the order is found a stretch at a time.
  const auto heavier = [&](int32_t a, int32_t b) { return logits[a] > logits[b]; };
  double mass = 0;
  for (auto from = tokens_.begin(); from != tokens_.end();) {
    const auto to = from + std::min(tokens_.end() - from, 64 + 3 * (from - tokens_.begin()));
    std::nth_element(from, to - 1, tokens_.end(), heavier);
    for (std::sort(from, to, heavier); from != to; ++from) {
      mass += weights_[*from];
      if (mass >= total * top_p) return logits[*from];
    }
  }
  return bar;
}

void RowSampler::Normalise() {
  const auto scale = static_cast<float>(1 / Sum(weights_));
  for (float& weight : weights_) weight *= scale;
}

void RowSampler::Draw(uint64_t noise, std::span<int32_t> draws) const {
  // The highest log w + Gumbel is the highest w / E, for an exponential E. As E is at least the
  // uniform that it comes from, most tokens lose before any logarithm is taken.
  const int count = static_cast<int>(weights_.size());
  const float least_noise = std::exp(-kMaxGumbel);
  float scores[kMaxDraws] = {};
  const float& worst = scores[draws.size() - 1];
  for (int token = 0; (token = device_.kernels.find_above(weights_.data(), token, count,
                                                          worst * least_noise)) < count;
       ++token) {
    const float uniform = Uniform(noise, token);
    if (weights_[token] < worst * uniform) continue;
    const float score = weights_[token] / -std::log1p(-uniform);
    if (score <= worst) continue;
    size_t place = draws.size() - 1;
    for (; place > 0 && score > scores[place - 1]; --place) {
      scores[place] = scores[place - 1];
      draws[place] = draws[place - 1];
    }
    scores[place] = score;
    draws[place] = token;
  }
}

int32_t RowSampler::DrawFromResidual(const SampleRow& request, const float* drafted) {
  const int count = static_cast<int>(weights_.size());
  std::vector<float>& draft = scratch_;
  draft.assign(drafted, drafted + count);
  Normalise();
  for (int i = 0; i < request.child_count; ++i) {
    const int32_t child = request.children[i];
    if (Uniform(request.noise, count + i) * draft[child] < weights_[child]) return child;

    // With nothing left the two were equal but for rounding, and the target stands as it is.
    if (!std::ranges::equal(weights_, draft, std::less_equal())) {
      for (int t = 0; t < count; ++t) weights_[t] = std::max(weights_[t] - draft[t], 0.0F);
      Normalise();
    }
    draft[child] = 0;
    if (Sum(draft) == 0) {
      std::ranges::fill(draft, 1);
      for (int rejected = 0; rejected <= i; ++rejected) draft[request.children[rejected]] = 0;
    }
    const auto scale = static_cast<float>(1 / std::max(Sum(draft), 1e-38));
    for (float& weight : draft) weight *= scale;
  }
  int32_t token = 0;
  Draw(request.noise, {&token, 1});
  return token;
}

void RowSampler::Score(std::span<const float> logits, const SampleRow& request, Sampled& result) {
  const int count = static_cast<int>(logits.size());
  weights_.resize(count);
  const float peak = device_.kernels.peak(logits.data(), count);
  const float log_sum =
      std::log(device_.kernels.exponentiate(logits.data(), peak, kLog2E, count, weights_.data()));
  const auto logprob = [&](int32_t token) {
    return token >= 0 ? logits[token] - peak - log_sum : -INFINITY;
  };
  result.logprob = logprob(request.scored_token >= 0 ? request.scored_token : result.draws[0]);
  std::ranges::fill(result.top_tokens, -1);
  device_.FindBest(logits, std::span(result.top_tokens, std::min(request.top_logprobs, count)));
  std::ranges::transform(result.top_tokens, result.top_logprobs, logprob);
}

}  // namespace longleaf
