#include "worker/draft/model_drafter.h"

#include <chrono>
#include <unordered_map>

#include "base/status.h"
#include "worker/draft/shape_chooser.h"
#include "worker/rank/planner.h"

namespace longleaf {
namespace {

// Under the residual rule the drafter's noise must be independent of the target's.
constexpr int kOwnNoise = 0x0D4AF7;

// The draft model's view of a sequence: its last tokens, as if they were all of it.
struct Reading {
  PageTable table;
  int start = 0;
  int computed = 0;
  TokenTree tree;  // The last one proposed.
};

// One sequence's tree, while it grows.
struct Growth {
  Draft& draft;
  Reading& reading;
  Tokens tokens;                   // From the reading's start.
  std::vector<int> node_of = {0};  // By node of the shape; -1 where too few tokens could be drawn.
  std::vector<uint64_t> seen = {0};  // By node of the tree: its ancestors' slots past `tokens`.
  int slots = 0;
};

// A sample in the plan being written.
struct Question {
  Growth* growth;
  int shape_node;
};

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(const Rank& leader, RankMembership& membership)
      : setup_(leader.draft_setup()),
        residual_(leader.options().draft.verify == Verification::kResidual),
        runner_(*membership.draft_runner),
        store_(membership.draft_memory.pools, membership.draft_memory.page_ids, false),
        planner_(store_),
        chooser_(leader.options().draft.chain ? 1 : kMaxDraws) {}

  absl::Status Propose(std::span<Draft> drafts, const DraftBudget& budget) override {
    shape_ = chooser_.Choose(static_cast<int>(drafts.size()), budget);
    for (auto& [sequence, reading] : readings_) reading.tree = TokenTree();
    if (shape_.size() == 1) return absl::OkStatus();
    saved_ = 0;

    std::vector<Growth> growths;
    growths.reserve(drafts.size());
    for (Draft& draft : drafts) {
      Growth growth = Start(draft);
      ASSIGN_OR_RETURN(const bool ready, CatchUp(growth));
      if (ready) growths.push_back(std::move(growth));
    }
    RETURN_IF_ERROR(GrowRoots(growths));
    for (int first = 1; first < std::ssize(shape_);) {
      // A level ends where the children of its first node begin.
      const int end = static_cast<int>(std::ranges::lower_bound(shape_, first) - shape_.begin());
      RETURN_IF_ERROR(GrowLevel(growths, {first, end}));
      first = end;
    }
    for (Growth& growth : growths) {
      // Accepted nodes are simply read again with the next root, which costs next to nothing.
      store_.Commit(growth.reading.table, growth.tokens);
      growth.reading.computed = static_cast<int>(growth.tokens.size());
      growth.reading.tree = growth.draft.tree;
      growth.draft.planned_nodes = static_cast<int>(shape_.size());
    }
    return absl::OkStatus();
  }

  void Observe(uint64_t sequence, std::span<const int32_t> tokens) override {
    const auto reading = readings_.find(sequence);
    if (reading == readings_.end()) return;
    const TokenTree& tree = reading->second.tree;
    std::optional<int> node = 0;
    for (size_t i = 0; i < tokens.size() && node; ++i) {
      const std::vector<int> children = tree.Children(*node);
      node = tree.Child(*node, tokens[i]);
      if (children.empty()) break;
      chooser_.ObserveChildren(static_cast<int>(children.size()), node ? *node - children[0] : -1);
    }
  }

  void Forget(uint64_t sequence) override {
    if (auto entry = readings_.extract(sequence)) store_.Release(entry.mapped().table);
  }

 private:
  // Near the end of its context the reading starts afresh, from the later half.
  Growth Start(Draft& draft) {
    const Reading blank{{HashChain("", store_.page_tokens())}};
    Reading& reading = readings_.try_emplace(draft.sequence, blank).first->second;
    const int size = static_cast<int>(draft.tokens.size());
    const int room = std::max(2, setup_.max_context - kMaxTreeNodes);
    if (size - reading.start > room) {
      store_.Release(reading.table);
      reading.start = size - room / 2;
      reading.computed = 0;
    }
    draft.max_depth = std::min(
        {draft.max_depth, setup_.max_context - room, store_.MostLevels({}, size - reading.start)});
    return {draft, reading, draft.tokens.subspan(reading.start)};
  }

  // Reads all but what the pass for the roots can take. False if there are no pages for the draft.
  absl::StatusOr<bool> CatchUp(Growth& growth) {
    Reading& reading = growth.reading;
    const int size = static_cast<int>(growth.tokens.size());
    while (size - reading.computed > kShortRead) {
      const int end = std::min(size - 1, reading.computed + setup_.step_tokens);
      if (!store_.Reserve(reading.table, end)) return false;
      AddChain(growth, end);
      RETURN_IF_ERROR(runner_.Run(planner_.Take()));
      store_.Commit(reading.table, growth.tokens.first(end));
      reading.computed = end;
    }
    return growth.draft.max_depth > 0 &&
           store_.Reserve(reading.table, size + static_cast<int>(shape_.size()));
  }

  int AddChain(const Growth& growth, int end) {
    planner_.AddSegment(growth.reading.table, growth.reading.computed, 0);
    int row = 0;
    for (int position = growth.reading.computed; position < end; ++position) {
      row = planner_.AddChainRow(growth.tokens[position], position);
    }
    return row;
  }

  absl::Status GrowRoots(std::span<Growth> growths) {
    for (Growth& growth : growths) {
      if (std::ssize(planner_.plan().rows) + kShortRead > setup_.step_tokens) {
        RETURN_IF_ERROR(Answer());
      }
      growth.node_of.resize(shape_.size(), -1);
      Ask(growth, 0, AddChain(growth, static_cast<int>(growth.tokens.size())));
    }
    return Answer();
  }

  absl::Status GrowLevel(std::span<Growth> growths, Range level) {
    for (Growth& growth : growths) {
      const TokenTree& tree = growth.draft.tree;
      const int size = static_cast<int>(growth.tokens.size());
      bool started = false;
      growth.seen.resize(tree.size());
      for (int shape_node = level.begin; shape_node < level.end; ++shape_node) {
        const int node = growth.node_of[shape_node];
        if (node < 0 || tree[node].depth() >= growth.draft.max_depth ||
            ChildrenOf(shape_node).size() == 0) {
          continue;
        }
        if (!std::exchange(started, true)) planner_.AddSegment(growth.reading.table, size, 0);
        const int slot = growth.slots++;
        growth.seen[node] = growth.seen[tree[node].parent] | uint64_t{1} << slot;
        Ask(growth, shape_node,
            planner_.AddNode(tree[node].token, size + tree[node].depth() - 1, size + slot,
                             growth.seen[node]));
      }
    }
    return Answer();
  }

  Range ChildrenOf(int shape_node) const {
    const auto [first, last] = std::equal_range(shape_.begin(), shape_.end(), shape_node);
    return {static_cast<int>(first - shape_.begin()), static_cast<int>(last - shape_.begin())};
  }

  void Ask(Growth& growth, int shape_node, int row) {
    Draft& draft = growth.draft;
    const int node = growth.node_of[shape_node];
    SampleRow sample = draft.filters;
    sample.draws = ChildrenOf(shape_node).size();
    sample.noise = NoiseKey(draft.seed, draft.choice,
                            static_cast<int>(draft.tokens.size()) + draft.tree[node].depth());
    if (residual_ && sample.temperature > 0) {
      sample.noise = Mix(~sample.noise, kOwnNoise);
      sample.save_to = saved_++;
      draft.tree.SetDistribution(node, sample.save_to);
    }
    std::vector<LogitEdit>& edits = samples_.edits;
    const auto first_edit = std::ssize(edits);
    const std::vector<int32_t> path = draft.tree.Path(node);
    draft.write_edits(path, edits);
    if (draft.matcher) sample.mask = draft.matcher->WriteMask(path, samples_.masks);
    // The target may pad its vocabulary further.
    const auto unknown = [&](const LogitEdit& edit) {
      return edit.token >= setup_.spec.vocabulary;
    };
    edits.erase(std::remove_if(edits.begin() + first_edit, edits.end(), unknown), edits.end());
    samples_.Add(sample);
    planner_.Pick(row);
    questions_.push_back({&growth, shape_node});
  }

  // Runs the plan, and adds the children that were drawn.
  absl::Status Answer() {
    if (questions_.empty()) return absl::OkStatus();
    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(runner_.Run(planner_.Take(), std::exchange(samples_, {})));
    chooser_.ObserveLevel(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    for (size_t i = 0; i < questions_.size(); ++i) {
      const auto [growth, shape_node] = questions_[i];
      const Range children = ChildrenOf(shape_node);
      const int32_t* draws = runner_.sampled()[i].draws;
      for (int child = 0; child < children.size() && draws[child] >= 0; ++child) {
        growth->node_of[children.begin + child] =
            growth->draft.tree.Add(growth->node_of[shape_node], draws[child]);
      }
    }
    questions_.clear();
    return absl::OkStatus();
  }

  static constexpr int kShortRead = 16;

  const Setup& setup_;
  bool residual_;
  Runner& runner_;
  PageStore store_;
  Planner planner_;
  ShapeChooser chooser_;
  std::unordered_map<uint64_t, Reading> readings_;

  std::vector<int> shape_;  // Parent links, which ascend.
  std::vector<Question> questions_;
  SamplePlan samples_;  // A row for each question.
  int saved_ = 0;       // Distributions, in this step.
};

}  // namespace

std::unique_ptr<Drafter> CreateModelDrafter(const Rank& leader, RankMembership& membership) {
  return std::make_unique<ModelDrafter>(leader, membership);
}

}  // namespace longleaf
