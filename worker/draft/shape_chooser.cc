#include "worker/draft/shape_chooser.h"

#include <algorithm>
#include <cmath>

namespace longleaf {
namespace {

constexpr int kMostLevels = 12;
constexpr int kObservationsPerSolve = 64;
constexpr int kLeastPatience = 64;
constexpr int kMostPatience = 2048;

}  // namespace

ShapeChooser::ShapeChooser(int most_children)
    : most_children_(most_children),
      rates_{0.6, 0.3, 0.2, 0.15, 0.1, 0.1, 0.1, 0.1},
      shapes_(Solve()),
      patience_(kLeastPatience) {}

TreeShapes ShapeChooser::Solve() const {
  std::vector<double> acceptance;
  double left = 1;
  for (const double rate : std::span(rates_).first(most_children_)) {
    acceptance.push_back(left * rate);
    left *= 1 - rate;
  }
  return {acceptance, kMaxTreeNodes, most_children_ == 1 ? kMaxTreeNodes : kMostLevels};
}

std::vector<int> ShapeChooser::Choose(int sequences, const DraftBudget& budget) {
  const int most =
      std::min(budget.nodes.value_or(kMaxTreeNodes), 1 + budget.spare_rows / sequences);
  const int most_levels = most_children_ == 1 ? kMaxTreeNodes : kMostLevels;
  const double unit = budget.costs.Seconds(1);
  const double level_cost = unit > 0 && level_seconds_ > 0 ? level_seconds_ / unit : 0.1;

  double best_rate = 0;
  std::pair best(1, 1);
  for (int nodes = budget.nodes ? most : 1; nodes <= most; ++nodes) {
    const double verification = budget.costs.Cost(budget.other_rows + sequences * (nodes - 1));
    for (int levels = 1; levels <= std::min(nodes, most_levels); ++levels) {
      const double tokens = shapes_.ExpectedTokens(nodes, levels);
      if (tokens < 0) continue;
      const double rate = (budget.other_rows + sequences * (tokens - 1)) /
                          (verification + level_cost * (levels - 1));
      if (rate > best_rate) std::tie(best_rate, best) = std::pair(rate, std::pair(nodes, levels));
    }
  }

  // Only drafting shows whether drafts would pay, so try one now and then, ever more rarely.
  if (best.first > 1) {
    patience_ = kLeastPatience;
  } else if (most > 1 && sequences == 1 && level_cost < 0.5 && ++steps_without_ >= patience_) {
    steps_without_ = 0;
    patience_ = std::min(2 * patience_, kMostPatience);
    best = {2, 2};
  }
  return shapes_.Parents(best.first, best.second);
}

void ShapeChooser::ObserveChildren(int children, int accepted) {
  for (int child = 0; child < (accepted < 0 ? children : accepted + 1); ++child) {
    rates_[child] = std::lerp(rates_[child], child == accepted ? 1.0 : 0.0, 0.02);
  }
  if (++observations_ % kObservationsPerSolve == 0 || patience_ > kLeastPatience) shapes_ = Solve();
}

void ShapeChooser::ObserveLevel(double seconds) {
  // A pass that lost its core must not end drafting.
  level_seconds_ = level_seconds_ > 0
                       ? std::lerp(level_seconds_, std::min(seconds, 2 * level_seconds_), 0.1)
                       : seconds;
}

}  // namespace longleaf
