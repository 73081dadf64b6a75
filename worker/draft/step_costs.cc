#include "worker/draft/step_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace longleaf {
namespace {

constexpr double kLearningRate = 0.1;
// A step that lost its core says nothing about rows.
constexpr double kMostSurprise = 0.15;
// Sizes that look too dear are not tried, so their estimates must drift back by themselves.
constexpr double kDrift = 0.001;

}  // namespace

StepCosts::StepCosts(double doubling_rows) {
  for (size_t i = 0; i < prior_.size(); ++i) {
    prior_[i] = std::log((doubling_rows + kKnots[i + 1] - 1) / (doubling_rows + kKnots[i] - 1));
  }
  growth_ = prior_;
}

StepCosts::Intervals StepCosts::Coverage(int rows) {
  Intervals coverage;
  for (size_t i = 0; i < coverage.size(); ++i) {
    coverage[i] = std::clamp(1.0 * (rows - kKnots[i]) / (kKnots[i + 1] - kKnots[i]), 0.0, 1.0);
  }
  return coverage;
}

double StepCosts::Cost(int rows) const {
  const Intervals coverage = Coverage(rows);
  const double beyond = std::max(1.0, 1.0 * rows / kKnots.back());
  return beyond *
         std::exp(std::inner_product(coverage.begin(), coverage.end(), growth_.begin(), 0.0));
}

void StepCosts::Observe(uint64_t batch, int rows, double seconds) {
  if (seconds <= 0) return;
  if (batch == last_batch_ && last_rows_ > 0 && rows != last_rows_) {
    const double surprise = std::log(seconds / last_seconds_ * Cost(last_rows_) / Cost(rows));
    Intervals change = Coverage(rows);
    std::ranges::transform(change, Coverage(last_rows_), change.begin(), std::minus());
    // Normalised least squares; the floor keeps a difference of one row from swinging an interval.
    const double norm = std::inner_product(change.begin(), change.end(), change.begin(), 0.25);
    const double step = kLearningRate * std::clamp(surprise, -kMostSurprise, kMostSurprise) / norm;
    for (size_t i = 0; i < growth_.size(); ++i) {
      growth_[i] = std::max(growth_[i] + step * change[i], prior_[i] / 8);
    }
  }
  for (size_t i = 0; i < growth_.size(); ++i) growth_[i] = std::lerp(growth_[i], prior_[i], kDrift);
  unit_seconds_ = std::lerp(unit_seconds_, seconds / Cost(rows), batch == last_batch_ ? 0.2 : 1.0);
  last_batch_ = batch;
  last_rows_ = rows;
  last_seconds_ = seconds;
}

}  // namespace longleaf
