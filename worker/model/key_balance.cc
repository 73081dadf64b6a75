#include "worker/model/key_balance.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace longleaf {
namespace {

// The largest of a head's channels lies about so many deviations out.
constexpr float kPeakDeviations = 2.5F;

// `sizes` are those of one head's channels.
std::vector<float> Divisors(const ModelSpec& spec, std::vector<float> sizes) {
  const size_t half = spec.rotary.frequencies.size();
  for (size_t c = 0; c < half; ++c)
    sizes[c] = sizes[c + half] = std::max(sizes[c], sizes[c + half]);
  for (float& size : sizes) size = std::isfinite(size) ? size : 0;
  std::vector<float> sorted = sizes;
  std::ranges::sort(sorted);
  const float median = sorted[sorted.size() / 2];
  for (float& size : sizes) {
    size = median > 0 ? std::exp2(std::round(std::log2(std::clamp(size / median, 0.25F, 4096.0F))))
                      : 1;
  }
  return sizes;
}

float SizeOfChannel(const HeadWeights& keys, int row, std::span<const float> input_gain) {
  float variance = 0;
  for (size_t i = 0; i < input_gain.size(); ++i) {
    const float weight = keys.weights.Row<float>(row)[i] * input_gain[i];
    variance += weight * weight;
  }
  return (keys.bias.empty() ? 0 : std::abs(keys.bias[row])) + kPeakDeviations * std::sqrt(variance);
}

void Scale(const HeadWeights& heads, int row, float factor) {
  for (float& weight : std::span(heads.weights.Row<float>(row), heads.weights.columns))
    weight *= factor;
  if (!heads.bias.empty()) heads.bias[row] *= factor;
}

}  // namespace

void BalanceProjections(const ModelSpec& spec, std::span<const float> input_gain,
                        HeadWeights queries, HeadWeights keys) {
  const int size = spec.head_size;
  for (int head = 0; head < keys.weights.rows / size; ++head) {
    std::vector<float> sizes(size);
    for (int c = 0; c < size; ++c) sizes[c] = SizeOfChannel(keys, head * size + c, input_gain);
    const std::vector<float> divisors = Divisors(spec, sizes);
    for (int c = 0; c < size; ++c) Scale(keys, head * size + c, 1 / divisors[c]);
    for (int c = 0; c < spec.GroupWidth(); ++c) {
      Scale(queries, head * spec.GroupWidth() + c, divisors[c % size]);
    }
  }
}

void BalanceGains(const ModelSpec& spec, std::span<float> query_gain, std::span<float> key_gain) {
  std::vector<float> sizes;
  for (const float gain : key_gain) sizes.push_back(std::abs(gain));
  const std::vector<float> divisors = Divisors(spec, sizes);
  for (size_t c = 0; c < divisors.size(); ++c) {
    key_gain[c] /= divisors[c];
    query_gain[c] *= divisors[c];
  }
}

}  // namespace longleaf
