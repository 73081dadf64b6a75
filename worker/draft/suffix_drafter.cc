#include "worker/draft/suffix_drafter.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "worker/draft/suffix_index.h"

namespace longleaf {
namespace {

constexpr double kLeastChance = 0.03;  // Of a node's whole path.

// How often guesses come true, by how long the match is and how many occurrences agree. A grammar's
// suggestions are two more kinds.
class Calibration {
 public:
  Calibration() {
    for (int kind = 0; kind < kMatchKinds; ++kind) {
      const double length = kLengths[kind / kShares];
      rates_[kind] = length / (length + 3) * static_cast<double>(kind % kShares + 1) / kShares;
    }
    rates_[KindOf({.forced = false})] = 0.7;
    rates_[KindOf({.forced = true})] = 0.85;
  }

  static int KindOf(Matcher::Suggestion suggestion) { return kMatchKinds + suggestion.forced; }
  static int KindOf(int matched, double share) {
    const auto length = std::ranges::upper_bound(kLengths, matched) - kLengths.begin() - 1;
    return static_cast<int>(length) * kShares +
           std::min(kShares - 1, static_cast<int>(share * kShares));
  }
  double Chance(int kind) const { return rates_[kind]; }
  void Learn(int kind, bool right) {
    rates_[kind] = std::lerp(rates_[kind], right ? 1.0 : 0.0, 0.03);
  }

 private:
  static constexpr std::array kLengths = {1, 2, 3, 4, 6, 9, 16, 32};
  static constexpr int kShares = 4;
  static constexpr int kMatchKinds = kLengths.size() * kShares;

  std::array<double, kMatchKinds + 2> rates_;
};

// A possible next node, with the occurrences that speak for it.
struct Candidate {
  int parent = 0;
  int32_t token = 0;
  std::vector<Occurrence> occurrences;
  double chance = 0;
  int kind = 0;
};

// A whole guess, likeliest node first. A step may verify only its start.
struct Guess {
  TokenTree tree;
  std::vector<double> chances;
  std::vector<int> kinds;
};

class SuffixDrafter final : public Drafter {
 public:
  absl::Status Propose(std::span<Draft> drafts, const DraftBudget& budget) override {
    std::vector<std::pair<double, Draft*>> nodes;
    const double bar = LeastUsefulChance(budget);
    for (Draft& draft : drafts) {
      State& state = states_[draft.sequence];
      const int most = std::min(budget.nodes.value_or(kMaxTreeNodes), budget.spare_rows + 1);
      state.guess = Grow(draft, state.index.Find(draft.tokens), most, bar);
      for (const double chance : std::span(state.guess.chances).subspan(1)) {
        nodes.emplace_back(chance, &draft);
      }
    }
    std::ranges::stable_sort(nodes, std::greater(), [](const auto& node) { return node.first; });
    nodes.resize(std::min<size_t>(nodes.size(), budget.spare_rows));
    if (!budget.nodes) nodes.resize(MostProductive(nodes, budget));

    for (const auto& [chance, draft] : nodes) ++draft->planned_nodes;
    for (Draft& draft : drafts) {
      draft.tree = states_[draft.sequence].guess.tree;
      draft.tree.Truncate(draft.planned_nodes);
    }
    return absl::OkStatus();
  }

  // Learns from the whole guess, verified or not, so it notices when drafting would pay again.
  void Observe(uint64_t sequence, std::span<const int32_t> tokens) override {
    const Guess& guess = states_[sequence].guess;
    std::optional<int> node = 0;
    for (size_t i = 0; i < tokens.size() && node; node = guess.tree.Child(*node, tokens[i++])) {
      for (const int child : guess.tree.Children(*node)) {
        calibration_.Learn(guess.kinds[child], guess.tree[child].token == tokens[i]);
      }
    }
  }

  void Forget(uint64_t sequence) override { states_.erase(sequence); }

 private:
  struct State {
    SuffixIndex index;
    Guess guess;
  };

  // Well below what a row costs, so that little time goes into nodes that will be left out.
  static double LeastUsefulChance(const DraftBudget& budget) {
    const int rows = budget.other_rows;
    const double row_cost = rows * (budget.costs.Cost(rows + 1) / budget.costs.Cost(rows) - 1);
    return budget.nodes ? kLeastChance : std::max(kLeastChance, row_cost / 2);
  }

  // How many of the nodes give the most tokens for the step's time.
  static size_t MostProductive(const std::vector<std::pair<double, Draft*>>& nodes,
                               const DraftBudget& budget) {
    double tokens = budget.other_rows;
    double best_rate = tokens / budget.costs.Cost(budget.other_rows);
    size_t best = 0;
    for (size_t count = 1; count <= nodes.size(); ++count) {
      tokens += nodes[count - 1].first;
      const double cost = budget.costs.Cost(budget.other_rows + static_cast<int>(count));
      const double rate = tokens / (cost * (1 + budget.surcharge));
      if (rate > best_rate) std::tie(best_rate, best) = std::pair(rate, count);
    }
    return best;
  }

  Guess Grow(const Draft& draft, const std::vector<Occurrence>& occurrences, int most,
             double bar) const {
    Guess guess{TokenTree(draft.tokens.back()), {1}, {0}};
    std::vector<Candidate> frontier;
    Expand(draft, guess, occurrences, frontier);
    while (guess.tree.size() < most && !frontier.empty()) {
      std::iter_swap(std::ranges::max_element(frontier, {}, &Candidate::chance),
                     frontier.end() - 1);
      const Candidate best = std::move(frontier.back());
      frontier.pop_back();
      // The root's best child is always kept, so that a poor rate can be seen to recover.
      if (best.chance < bar && guess.tree.size() > 1) break;
      guess.tree.Add(best.parent, best.token);
      guess.chances.push_back(best.chance);
      guess.kinds.push_back(best.kind);
      Expand(draft, guess, best.occurrences, frontier);
    }
    return guess;
  }

  // Adds the children of the newest node to the frontier.
  void Expand(const Draft& draft, const Guess& guess, const std::vector<Occurrence>& occurrences,
              std::vector<Candidate>& frontier) const {
    const int node = guess.tree.size() - 1;
    const int depth = guess.tree[node].depth();
    if (depth >= draft.max_depth) return;
    const std::vector<int32_t> path =
        draft.matcher ? guess.tree.Path(node) : std::vector<int32_t>();
    const size_t first = frontier.size();
    const auto find_child = [&](int32_t token) {
      return std::ranges::find(frontier.begin() + first, frontier.end(), token, &Candidate::token);
    };
    double total = 0;
    for (const Occurrence& occurrence : occurrences) {
      // An occurrence that runs into the end is a loop, and goes round again.
      const int period = static_cast<int>(draft.tokens.size()) - occurrence.next;
      const int32_t token = draft.tokens[occurrence.next + depth % period];
      auto child = find_child(token);
      if (child == frontier.end()) {
        if (draft.matcher && !draft.matcher->Allows(path, token)) continue;
        child = frontier.insert(child, {node, token});
      }
      child->occurrences.push_back(occurrence);
      // One long match outweighs many short ones.
      const double weight = std::pow(occurrence.matched, 3);
      child->chance += weight;
      total += weight;
    }
    for (Candidate& child : std::span(frontier).subspan(first)) {
      const int matched = std::ranges::max(child.occurrences, {}, &Occurrence::matched).matched;
      child.kind = Calibration::KindOf(matched + depth, child.chance / total);
      child.chance = guess.chances[node] * calibration_.Chance(child.kind);
    }

    const auto suggestion = draft.matcher ? draft.matcher->Suggest(path) : std::nullopt;
    if (!suggestion) return;
    auto child = find_child(suggestion->token);
    if (child == frontier.end()) child = frontier.insert(child, {node, suggestion->token});
    const int kind = Calibration::KindOf(*suggestion);
    const double chance = guess.chances[node] * calibration_.Chance(kind);
    if (chance > child->chance) std::tie(child->chance, child->kind) = std::pair(chance, kind);
  }

  absl::flat_hash_map<uint64_t, State> states_;
  Calibration calibration_;
};

}  // namespace

std::unique_ptr<Drafter> CreateSuffixDrafter() { return std::make_unique<SuffixDrafter>(); }

}  // namespace longleaf
