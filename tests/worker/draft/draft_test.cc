#include <gmock/gmock.h>

#include <numeric>

#include "tests/worker/engine/test_group.h"
#include "worker/draft/shape_chooser.h"
#include "worker/draft/suffix_drafter.h"

namespace longleaf {
namespace {

using ::testing::ElementsAre;

std::vector<double> SequoiasAcceptance() {
  std::vector<double> acceptance = {423, 72, 38, 15, 13, 10, 3, 2, 8, 3, 5, 3, 4, 2, 1, 2,
                                    1,   2,  0,  2,  2,  2,  0, 1, 0, 1, 0, 0, 0, 1, 1, 1};
  for (double& count : acceptance) count /= 667;
  return acceptance;
}

TEST(TreeShapes, GiveSequoiasValues) {
  const TreeShapes shapes(SequoiasAcceptance(), 64, 10);
  for (int nodes = 2;
       const double tokens : {1.63418, 2.29143, 2.73217, 3.13029, 3.50074, 3.85231}) {
    EXPECT_NEAR(shapes.ExpectedTokens(nodes, 10), tokens, 1e-5) << nodes;
    nodes *= 2;
  }
  EXPECT_NEAR(shapes.ExpectedTokens(8, 5), 2.69805, 1e-5);
}

TEST(TreeShapes, EachTreeIsWorthWhatItsTableSays) {
  const std::vector<double> acceptance = SequoiasAcceptance();
  const TreeShapes shapes(acceptance, 64, 10);
  for (int nodes = 1; nodes <= 64; ++nodes) {
    const int levels = 3 + nodes % 8;
    const std::vector<int> parents = shapes.Parents(nodes, levels);
    ASSERT_EQ(parents.size(), nodes);
    ASSERT_TRUE(std::ranges::is_sorted(parents));
    std::vector<double> chances = {1};
    std::vector<int> children(nodes);
    for (const int parent : std::span(parents).subspan(1)) {
      chances.push_back(chances[parent] * acceptance[children[parent]++]);
    }
    EXPECT_NEAR(std::reduce(chances.begin(), chances.end()), shapes.ExpectedTokens(nodes, levels),
                1e-9);
  }
}

TEST(StepCosts, LearnsAShapeWhileTheContextGrows) {
  StepCosts costs(16);
  for (int step = 0; step < 2000; ++step) {
    const int rows = 1 + static_cast<int>(Mix(1, step) % 32);
    costs.Observe(1, rows, (1 + step / 200.0) * std::max(1.0, rows / 12.0));
  }
  EXPECT_NEAR(costs.Cost(8), 1, 0.15);
  EXPECT_NEAR(costs.Cost(24), 2, 0.25);
}

TEST(ShapeChooser, ShrinksToNothingWhenDraftsMissOrRowsAreDear) {
  const StepCosts costs(16);
  ShapeChooser chooser(kMaxDraws);
  EXPECT_GT(chooser.Choose(1, {1, 200, std::nullopt, costs}).size(), 2);
  EXPECT_EQ(chooser.Choose(100, {100, 156, std::nullopt, costs}).size(), 1);
  for (int i = 0; i < 512; ++i) chooser.ObserveChildren(kMaxDraws, -1);
  EXPECT_EQ(chooser.Choose(1, {1, 200, std::nullopt, costs}).size(), 1);
}

TokenTree Guess(Drafter& drafter, std::span<const int32_t> tokens, int other_rows = 1) {
  Draft draft{.tokens = tokens, .max_depth = 5, .tree = TokenTree(tokens.back())};
  EXPECT_TRUE(drafter.Propose({&draft, 1}, {other_rows, 63, std::nullopt, StepCosts(16)}).ok());
  return draft.tree;
}

TEST(SuffixDrafter, ContinuesAQuoteFromFarBack) {
  std::vector<int32_t> tokens = RandomTokens(100000, 1, 50);
  const std::vector<int32_t> passage(tokens.begin() + 500, tokens.begin() + 525);
  tokens.insert(tokens.end(), passage.begin(), passage.begin() + 20);
  const TokenTree tree = Guess(*CreateSuffixDrafter(), tokens);
  std::optional<int> node = 0;
  for (int i = 20; i < 25 && node; ++i) node = tree.Child(*node, passage[i]);
  EXPECT_TRUE(node.has_value());
  EXPECT_EQ(Guess(*CreateSuffixDrafter(), tokens, 300).size(), 1) << "no draft under load";
}

TEST(SuffixDrafter, FollowsALoopPastTheEnd) {
  const std::vector<int32_t> tokens = {1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2};
  const TokenTree tree = Guess(*CreateSuffixDrafter(), tokens);
  EXPECT_THAT(tree.Path(tree.size() - 1), ElementsAre(1, 2, 1, 2, 1));
}

TEST(SuffixDrafter, StopsDraftingWhenItsGuessesMiss) {
  const auto drafter = CreateSuffixDrafter();
  const std::vector<int32_t> tokens = RandomTokens(1000, 1, 200);
  int late_nodes = 0;
  for (int size = 300; size < 1000; ++size) {
    const int nodes = Guess(*drafter, std::span(tokens).first(size)).size() - 1;
    if (size >= 800) late_nodes += nodes;
    drafter->Observe(0, {&tokens[size], 1});
  }
  EXPECT_LT(late_nodes, 20);
}

}  // namespace
}  // namespace longleaf
