#include "worker/engine/step.h"

#include "base/status.h"

namespace longleaf {
namespace {

SampleRow FiltersOf(const Sampling& sampling) {
  return {.temperature = sampling.temperature,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .top_k = sampling.top_k};
}

Token TokenOf(int32_t id, const Sampled& sampled, std::optional<int> logprobs) {
  Token token{.id = id, .logprob = logprobs ? sampled.logprob : 0};
  for (int i = 0; i < logprobs.value_or(0) && sampled.top_tokens[i] >= 0; ++i) {
    token.alternatives.push_back({sampled.top_tokens[i], sampled.top_logprobs[i]});
  }
  return token;
}

void CountDraft(const TokenTree& tree, int accepted, auto& totals) {
  totals.drafts += tree.size() > 1 ? 1 : 0;
  totals.draft_tokens += tree.size() - 1;
  totals.accepted_tokens += accepted;
}

}  // namespace

Step::Step(const Schedule& schedule, PageStore& store, Planner& planner)
    : store_(store), planner_(planner), spare_rows_(schedule.spare_rows) {
  for (const auto& [sequence, rows] : schedule.work) {
    items_.push_back({sequence, rows, TokenTree(sequence->tokens().back())});
  }
}

absl::Status Step::Speculate(Drafter& drafter, const StepCosts& costs, std::optional<int> nodes) {
  std::vector<Draft> drafts;
  std::vector<Item*> owners;
  int rows = 0;
  for (Item& item : items_) {
    Sequence& sequence = *item.sequence;
    const Sampling& sampling = sequence.request.sampling;
    rows += item.chain_rows;
    const int levels =
        std::min(sequence.limit - sequence.known(), store_.MostLevels(sequence.computed));
    if (sequence.gap() > 1 || levels < 2) continue;
    drafts.push_back({sequence.id, sequence.tokens(), FiltersOf(sampling), sampling.seed,
                      sampling.choice, levels - 1,
                      std::bind_front(&LogitEdits::Write, &sequence.edits), item.tree});
    owners.push_back(&item);
  }
  if (drafts.empty() || spare_rows_ == 0) return absl::OkStatus();

  RETURN_IF_ERROR(drafter.Propose(drafts, {rows, spare_rows_, nodes, costs}));
  for (size_t i = 0; i < drafts.size(); ++i) {
    Sequence& sequence = *owners[i]->sequence;
    owners[i]->drafted = true;
    if (store_.Reserve(sequence.table, sequence.computed + drafts[i].planned_nodes)) {
      owners[i]->tree = std::move(drafts[i].tree);
    }
  }
  return absl::OkStatus();
}

StepPlan Step::Plan() {
  for (Item& item : items_) PlanItem(item);
  return planner_.Take();
}

void Step::PlanItem(Item& item) {
  const Sequence& sequence = *item.sequence;
  const int start = sequence.computed;
  planner_.AddSegment(sequence.table, start, sequence.state);
  item.first_row = static_cast<int>(planner_.plan().rows.size());
  item.first_sample = static_cast<int>(planner_.plan().samples.size());

  if (item.tree.size() > 1) {
    for (int node = 0; node < item.tree.size(); ++node) {
      const TokenTree::Node& guess = item.tree[node];
      const int row =
          planner_.AddNode(guess.token, start + guess.depth(), start + node, guess.ancestors);
      planner_.AddSample(row, SampleAt(item, node));
    }
    return;
  }
  int row = 0;
  for (int position = start; position < start + item.chain_rows; ++position) {
    row = planner_.AddChainRow(sequence.tokens()[position], position);
    if (!sequence.Scores(position)) continue;
    planner_.AddSample(row, {.scored_token = sequence.tokens()[position + 1],
                             .top_logprobs = sequence.request.logprobs.value_or(0)});
  }
  if (item.generates()) planner_.AddSample(row, SampleAt(item, 0));
}

// Each node samples as it would with no draft, after its own path.
SampleRow Step::SampleAt(Item& item, int node) {
  Sequence& sequence = *item.sequence;
  const Sampling& sampling = sequence.request.sampling;
  SampleRow sample = FiltersOf(sampling);
  sample.noise =
      NoiseKey(sampling.seed, sampling.choice, sequence.known() + item.tree[node].depth());
  sample.draws = 1;
  sample.top_logprobs = sequence.request.logprobs.value_or(-1);

  std::vector<LogitEdit>& edits = planner_.plan().edits;
  sample.first_edit = static_cast<int32_t>(edits.size());
  sequence.edits.Write(item.tree.Path(node), edits);
  sample.edits = static_cast<int32_t>(edits.size()) - sample.first_edit;

  sample.drafted_from = item.tree[node].distribution;
  if (sample.drafted_from >= 0) {
    for (const int child : item.tree.Children(node)) {
      sample.children[sample.child_count++] = item.tree[child].token;
    }
  }
  return sample;
}

std::vector<Step::Outcome> Step::Settle(std::span<const Sampled> sampled, Drafter* drafter) {
  std::vector<Outcome> outcomes;
  for (int segment = 0; segment < std::ssize(items_); ++segment) {
    Item& item = items_[segment];
    Sequence& sequence = *item.sequence;
    Update update;
    int sample = item.first_sample;
    while (sequence.scored < sequence.computed + item.chain_rows &&
           sequence.Scores(sequence.scored)) {
      update.prompt_scores.push_back(TokenOf(sequence.tokens()[++sequence.scored],
                                             sampled[sample++],
                                             sequence.request.logprobs.value_or(0)));
    }
    const std::vector<int> path =
        item.generates() ? Accept(item, sampled.subspan(sample), update) : std::vector{0};
    item.accepted = static_cast<int>(path.size()) - 1;
    CountDraft(item.tree, item.accepted, sequence.usage);
    Commit(item, segment, path);
    if (item.drafted) drafter->Observe(sequence.id, sequence.tokens().last(update.tokens.size()));

    const bool is_complete = sequence.gap() == 0 || !update.tokens.empty();
    if (update.finish == Finish::kNotYet && is_complete && sequence.known() >= sequence.limit) {
      update.finish = Finish::kLength;
    }
    // Reading it all again after a preemption is no news to the client.
    if (sequence.known() > sequence.given && update.tokens.empty()) continue;
    update.prompt_done = std::min(sequence.computed, sequence.given);
    update.usage = sequence.usage;
    outcomes.push_back({&sequence, std::move(update)});
  }
  return outcomes;
}

// Under either rule, a child is accepted exactly when it is the token that its parent's row gave.
std::vector<int> Step::Accept(const Item& item, std::span<const Sampled> sampled, Update& update) {
  Sequence& sequence = *item.sequence;
  Request& request = sequence.request;
  std::vector<int> path;
  for (std::optional<int> node = 0; node;) {
    const int32_t token = sampled[*node].draws[0];
    path.push_back(*node);
    update.tokens.push_back(TokenOf(token, sampled[*node], request.logprobs));
    request.tokens.push_back(token);
    sequence.edits.AddOutput(token);
    if (std::ranges::count(request.stop_tokens, token) > 0) {
      update.finish = Finish::kStop;
      break;
    }
    node = item.tree.Child(*node, token);
  }
  return path;
}

void Step::Commit(const Item& item, int segment, std::span<const int> path) {
  Sequence& sequence = *item.sequence;
  StepPlan& next = planner_.plan();
  const int rows = item.chain_rows + item.accepted;
  for (int i = 0; i < rows; ++i) {
    const int row = item.tree.size() > 1 ? path[i] : i;
    if (row != i || store_.SummaryLag() > 0) next.kept_rows.push_back(item.first_row + row);
  }
  sequence.computed += rows;
  for (const int index :
       store_.Commit(sequence.table, sequence.tokens().first(sequence.computed))) {
    next.filled_pages.push_back({segment, index});
  }
}

void Step::Report(EngineStats& stats) const {
  for (const Item& item : items_) CountDraft(item.tree, item.accepted, stats);
}

std::optional<uint64_t> Step::DecodingBatch() const {
  uint64_t name = 0;
  for (const Item& item : items_) {
    if (item.sequence->gap() > 1) return std::nullopt;
    name = Mix(name, item.sequence->id);
  }
  return name;
}

}  // namespace longleaf
