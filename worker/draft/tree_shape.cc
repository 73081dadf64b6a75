#include "worker/draft/tree_shape.h"

namespace longleaf {

TreeShapes::TreeShapes(std::span<const double> acceptance, int most_nodes, int most_levels)
    : most_levels_(most_levels),
      best_(Index(most_nodes + 1, 0)),
      by_children_(acceptance.size() + 1, best_) {
  for (int levels = 1; levels <= most_levels; ++levels) {
    best_[Index(1, levels)] = by_children_[0][Index(1, levels)] = {1, 0};
    for (int nodes = 2; nodes <= most_nodes; ++nodes) {
      for (int children = 1; children <= std::ssize(acceptance); ++children) {
        Best& tree = by_children_[children][Index(nodes, levels)];
        for (int rest = 1; rest < nodes; ++rest) {
          const double before = by_children_[children - 1][Index(rest, levels)].tokens;
          const double last = ExpectedTokens(nodes - rest, levels - 1);
          const double tokens = before + acceptance[children - 1] * last;
          if (before > 0 && last > 0 && tokens > tree.tokens) tree = {tokens, rest};
        }
        Best& overall = best_[Index(nodes, levels)];
        if (tree.tokens > overall.tokens) overall = {tree.tokens, children};
      }
    }
  }
}

std::vector<int> TreeShapes::Parents(int nodes, int levels) const {
  struct Subtree {
    int nodes;
    int levels;
  };
  std::vector<int> parents = {-1};
  std::vector<Subtree> subtrees = {{nodes, levels}};
  for (int node = 0; node < std::ssize(subtrees); ++node) {
    auto [size, height] = subtrees[node];
    const int children = best_[Index(size, height)].choice;
    const size_t first = subtrees.size();
    parents.resize(first + children, node);
    subtrees.resize(first + children);
    for (int child = children; child > 0; --child) {
      const int rest = by_children_[child][Index(size, height)].choice;
      subtrees[first + child - 1] = {size - rest, height - 1};
      size = rest;
    }
  }
  return parents;
}

}  // namespace longleaf
