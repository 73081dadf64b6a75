#include "worker/rank/setup.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>

#include "base/status.h"
#include "worker/model/sharding.h"

namespace longleaf {
namespace {

constexpr int kMaxContext = 1 << 26;
constexpr int kMaxStepTokens = 1 << 16;

absl::Status CheckRange(const char* flag, int value, int least, int most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return InvalidArgument(flag, " is ", value, "; it must be from ", least, " to ", most);
}

absl::Status CheckMultiple(const char* flag, int value, int of, const char* unit) {
  if (value % of == 0) return absl::OkStatus();
  return InvalidArgument(flag, " is ", value, ", which is not a multiple of ", unit, of, "; try ",
                         RoundUp(value, of));
}

absl::Status CheckBlock(int block) {
  RETURN_IF_ERROR(CheckRange("--block", block, 16, kMaxBlock));
  return CheckMultiple("--block", block, 16, "");
}

absl::StatusOr<AttentionRule> DenseRule(const AttentionOptions& options) {
  if (options.sinks || options.window || options.retrieve || options.representatives ||
      options.selector || options.far_positions || options.far_scale) {
    return InvalidArgument(
        "--sinks, --window, --retrieve, --selector, --representatives, --far-positions and "
        "--far-scale need --attention retrieval");
  }
  const AttentionRule rule{.block = options.block.value_or(64)};
  RETURN_IF_ERROR(CheckBlock(rule.block));
  return rule;
}

// Of the dense layers beside indexed ones, whose blocks are the pages.
absl::StatusOr<AttentionRule> RuleBesideIndex(AttentionOptions options, int block) {
  if (options.retrieval) {
    return InvalidArgument("this model chooses its own blocks; leave out --attention retrieval");
  }
  if (options.block.value_or(block) != block) {
    return InvalidArgument("--block is ", *options.block, ", but this model's index needs ", block);
  }
  options.block = block;
  return DenseRule(options);
}

absl::Status SettleFarPositions(const AttentionOptions& options, int trained, int max_context,
                                AttentionRule& rule) {
  const bool stretches = max_context > trained || options.far_scale;
  rule.far_positions =
      options.far_positions.value_or(stretches ? FarPositions::kScaled : FarPositions::kTrue);
  if (rule.far_positions != FarPositions::kScaled) {
    return options.far_scale ? InvalidArgument("--far-scale needs --far-positions scaled")
                             : absl::OkStatus();
  }
  // The least that keeps every distance within those that the model was trained on.
  const int least =
      std::max(1, CeilDiv(max_context - rule.window, std::max(1, trained - rule.window)));
  rule.far_scale = options.far_scale.value_or(least);
  return CheckRange("--far-scale", rule.far_scale, least, kMaxContext);
}

// By default a token reads an eighth of the trained length, up to 8,192 keys.
absl::StatusOr<AttentionRule> RetrievalRule(const AttentionOptions& options, int trained,
                                            int max_context) {
  const int budget = std::clamp(trained / 8, 128, 8192);
  AttentionRule rule{.block = options.block.value_or(budget > 2048 ? 64 : 32)};
  RETURN_IF_ERROR(CheckBlock(rule.block));
  rule.selector = options.selector.value_or(Selector::kSketch);
  rule.sinks = options.sinks.value_or(rule.block);
  rule.window = options.window.value_or(RoundUp(budget * 3 / 8, rule.block));
  // One block's worth goes to the keys between the window and the last sealed block.
  rule.retrieve = options.retrieve.value_or(std::max(1, budget * 5 / 8 / rule.block - 2));
  RETURN_IF_ERROR(CheckRange("--sinks", rule.sinks, 0, trained));
  RETURN_IF_ERROR(CheckRange("--window", rule.window, rule.block, trained));
  RETURN_IF_ERROR(CheckRange("--retrieve", rule.retrieve, 0, kMaxRetrieve));
  RETURN_IF_ERROR(CheckMultiple("--sinks", rule.sinks, rule.block, "--block "));
  RETURN_IF_ERROR(CheckMultiple("--window", rule.window, rule.block, "--block "));
  if (rule.selector == Selector::kRepresentatives) {
    rule.representatives = options.representatives.value_or(4);
    RETURN_IF_ERROR(CheckRange("--representatives", rule.representatives, 1, rule.block));
  } else if (options.representatives) {
    return InvalidArgument("--representatives needs --selector representatives");
  }
  RETURN_IF_ERROR(SettleFarPositions(options, trained, max_context, rule));
  return rule;
}

// Of the layers that have none of their own.
absl::StatusOr<AttentionRule> FullRule(const AttentionOptions& options, const Setup& setup) {
  const ModelSpec& spec = setup.spec;
  if (spec.index_rule.indexed()) return RuleBesideIndex(options, spec.index_rule.block);
  return options.retrieval ? RetrievalRule(options, spec.trained_context, setup.max_context)
                           : DenseRule(options);
}

// A sliding-window layer keeps its own rule, under retrieval too.
void AssignPools(const AttentionRule& full_rule, Setup& setup) {
  for (const LayerSpec& layer : setup.spec.layers) {
    AttentionRule rule = layer.indexed ? setup.spec.index_rule : full_rule;
    if (layer.window > 0) rule = {.block = full_rule.block, .window = layer.window};
    const auto pool = std::ranges::find(setup.rules, rule) - setup.rules.begin();
    if (pool == std::ssize(setup.rules)) setup.rules.push_back(rule);
    setup.pool_of_layer.push_back(static_cast<int>(pool));
  }
}

std::string NameOfSelector(const AttentionRule& rule) {
  if (rule.selector == Selector::kRepresentatives)
    return Cat(rule.representatives, " representatives");
  if (rule.indexed()) return "the model's index";
  return rule.selector == Selector::kBounds ? "bounds" : "sketch";
}

std::string NameOfFarPositions(const AttentionRule& rule) {
  if (rule.far_positions == FarPositions::kScaled) return Cat("scaled by ", rule.far_scale);
  return rule.far_positions == FarPositions::kFixed ? "fixed" : "true";
}

template <class Number>
std::string HashOf(const std::vector<Number>& numbers) {
  return Cat(absl::Hex(XXH3_64bits(numbers.data(), numbers.size() * sizeof(Number))));
}

// All of the spec but its family and its rotary, which are settings of their own. The bindings stop
// compiling when a struct gains a field, so that none can be forgotten.
std::string HashOf(const ModelSpec& spec) {
  const auto& [family, vocabulary, width, mlp_width, kv_heads, group_heads, head_size,
               trained_context, epsilon, gain_offset, tied_embeddings, qkv_bias, output_bias,
               head_norms, rotary, gating, layers, index, routing, router_bias, expert_width,
               shared_width] = spec;
  const auto& [slope, limit, offset] = gating;
  const auto& [routed, active, shared, score, normalises, scale] = routing;
  std::vector<double> numbers;
  const auto add = [&](auto... fields) { (numbers.push_back(static_cast<double>(fields)), ...); };
  add(vocabulary, width, mlp_width, kv_heads, group_heads, head_size, trained_context, epsilon,
      gain_offset, tied_embeddings, qkv_bias, output_bias, head_norms, router_bias, expert_width,
      shared_width, slope, limit, offset, routed, active, shared, score, normalises, scale);
  add(index.block, index.window, index.retrieve, index.index_size);
  for (const auto& [window, indexed, has_experts] : layers) add(window, indexed, has_experts);
  return HashOf(numbers);
}

}  // namespace

KvLayout Setup::LayoutOf(int rank) const {
  KvLayout layout;
  for (const AttentionRule& rule : rules) {
    layout.shapes.push_back({type, spec.head_size, spec.group_heads, 0, rule, 0, int8.kv});
  }
  layout.summary_of_slice.resize(rules.size());
  for (int layer = 0; layer < std::ssize(pool_of_layer); ++layer) {
    const int pool = pool_of_layer[layer];
    KvShape& shape = layout.shapes[pool];
    layout.layers.push_back({pool, shape.slices});
    const int heads = KvHeadsOf(spec, layer, rank, ranks).size();
    for (int head = 0; head < heads; ++head, ++shape.slices) {
      layout.summary_of_slice[pool].push_back(shape.Summaries());
    }
    shape.layers += heads > 0 ? 1 : 0;
  }
  return layout;
}

Settings Setup::Describe() const {
  // Rounded, since two maths libraries may differ in a double's last bit.
  std::vector<float> rope(spec.rotary.frequencies.begin(), spec.rotary.frequencies.end());
  rope.push_back(spec.rotary.gain);
  const char* type_name = type == DType::kF32 ? "f32" : "bf16";
  Settings settings = {{"model", Cat(spec.family, " with ", spec.layers.size(), " layers and ",
                                     spec.Parameters(), " parameters")},
                       {"rope", HashOf(rope)},
                       {"constants", HashOf(spec)},
                       {"dtype", type_name},
                       {"quantize", int8.weights ? "int8" : "none"},
                       {"kv-dtype", int8.kv ? "int8" : type_name},
                       {"attention", "dense"}};
  for (const AttentionRule& rule : rules) {
    if (!rule.retrieves()) continue;
    settings["attention"] = rule.indexed() ? "sparse" : "retrieval";
    settings["block"] = Cat(rule.block);
    settings["sinks"] = Cat(rule.sinks);
    settings["window"] = Cat(rule.window);
    settings["retrieve"] = Cat(rule.retrieve);
    settings["far-positions"] = NameOfFarPositions(rule);
    settings["selector"] = NameOfSelector(rule);
  }
  return settings;
}

absl::StatusOr<Setup> SettleOptions(const WorkerOptions& options, bool on_gpu) {
  Setup setup{.type = options.type, .int8 = options.int8, .on_gpu = on_gpu, .ranks = options.ranks};
  ASSIGN_OR_RETURN(setup.spec, ReadModelSpec(options.model, options.rope_scaling));
  const int trained = setup.spec.trained_context;
  setup.max_context = options.max_context.value_or(std::min(trained, kMaxContext));
  setup.step_tokens = options.step_tokens.value_or(on_gpu ? 4096 : 512);
  RETURN_IF_ERROR(CheckRange("--tp", options.ranks, 1, kMaxRanks));
  RETURN_IF_ERROR(CheckRange("--max-context", setup.max_context, 2, kMaxContext));
  RETURN_IF_ERROR(CheckRange("--step-tokens", setup.step_tokens, 1, kMaxStepTokens));
  RETURN_IF_ERROR(CheckRange("--max-running", options.max_running, 1, kMaxLogitRows));
  RETURN_IF_ERROR(CheckRange("--draft-nodes", options.draft.nodes.value_or(1), 1, kMaxTreeNodes));

  ASSIGN_OR_RETURN(const AttentionRule rule, FullRule(options.attention, setup));
  AssignPools(rule, setup);
  const bool has_full_layers = std::ranges::count(setup.spec.layers, 0, &LayerSpec::window) > 0;
  if (rule.retrieves() && !has_full_layers) {
    return InvalidArgument("every layer of this model sees only its last ", setup.rules[0].window,
                           " tokens, so there is nothing to retrieve; use --attention dense");
  }
  if (setup.max_context > trained && has_full_layers && !rule.moves_far_keys()) {
    return InvalidArgument("--max-context ", setup.max_context, " is past the ", trained,
                           " tokens that the model was trained for; lower it, or use ",
                           setup.spec.index_rule.indexed()
                               ? ""
                               : "--attention retrieval with --far-positions scaled or fixed, or ",
                           "--rope-scaling");
  }
  return setup;
}

}  // namespace longleaf
