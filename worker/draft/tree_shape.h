// Sequoia's best tree shapes (arXiv 2402.12374), by dynamic programming.
#pragma once

#include <span>
#include <vector>

namespace longleaf {

class TreeShapes {
 public:
  // `acceptance[b]` is the chance that a node's child b is the accepted one.
  TreeShapes(std::span<const double> acceptance, int most_nodes, int most_levels);

  // Of the best tree with exactly `nodes` nodes on at most `levels` levels, both counting the root.
  // Negative if there is none.
  double ExpectedTokens(int nodes, int levels) const { return best_[Index(nodes, levels)].tokens; }
  // That tree's parent links, level by level, with -1 for the root.
  std::vector<int> Parents(int nodes, int levels) const;

 private:
  struct Best {
    double tokens = -1;
    int choice = 0;
  };

  int Index(int nodes, int levels) const { return nodes * (most_levels_ + 1) + levels; }

  int most_levels_;
  std::vector<Best> best_;  // The choice is the number of children at the root.
  // By that number. The choice is the size of the tree without the last child's subtree.
  std::vector<std::vector<Best>> by_children_;
};

}  // namespace longleaf
