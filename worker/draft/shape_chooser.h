#pragma once

#include <array>
#include <vector>

#include "worker/draft/drafter.h"
#include "worker/draft/tree_shape.h"

namespace longleaf {

// Picks the shape of a draft model's trees from the acceptance rates and times seen so far.
class ShapeChooser {
 public:
  explicit ShapeChooser(int most_children);

  // Parent links, level by level, for each of `sequences` trees. Just a root means no draft.
  std::vector<int> Choose(int sequences, const DraftBudget& budget);

  // A verified node had `children`, of which `accepted` was right, or none if that is negative.
  void ObserveChildren(int children, int accepted);
  // One pass of the draft model.
  void ObserveLevel(double seconds);

 private:
  TreeShapes Solve() const;

  int most_children_;
  std::array<double, kMaxDraws> rates_;  // Of child b, given that those before it were wrong.
  TreeShapes shapes_;
  int observations_ = 0;
  double level_seconds_ = 0;
  int steps_without_ = 0;
  int patience_ = 0;
};

}  // namespace longleaf
