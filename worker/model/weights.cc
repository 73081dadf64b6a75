#include "worker/model/weights.h"

#include "base/status.h"
#include "worker/model/key_balance.h"
#include "worker/model/sharding.h"

namespace longleaf {
namespace {

Range Times(Range range, int factor) { return {range.begin * factor, range.end * factor}; }

// Some outputs of a linear layer.
struct Linear {
  Tensor weights;
  std::vector<float> bias;  // May be empty.
};

// Whole, as the checkpoint has it.
struct Mlp {
  Tensor gate;
  Tensor up;
  Tensor down;
};

class Loader {
 public:
  Loader(const ModelSpec& spec, Checkpoint& checkpoint, Backend& backend, const Shard& shard)
      : spec_(spec),
        checkpoint_(checkpoint),
        backend_(backend),
        shard_(shard),
        weights_{.rank = shard.rank,
                 .sums_over_ranks = !backend.info().exact,
                 .width = SplitColumns(spec.width, shard.ranks),
                 .vocabulary = SplitColumns(spec.vocabulary, shard.ranks)} {}

  absl::StatusOr<Weights> Load() && {
    if (const std::string surplus = Cat("model.layers.", spec_.layers.size());
        checkpoint_.Has(surplus + ".input_layernorm.weight")) {
      return InvalidArgument("the weights have ", surplus, ", but num_hidden_layers is ",
                             spec_.layers.size(), "; check that config.json is this model's");
    }
    // Either name will do for tied weights, and a file may have both.
    const std::string input = "model.embed_tokens";
    const std::string output = "lm_head";
    const bool only_output = spec_.tied_embeddings && !checkpoint_.Has(input + ".weight") &&
                             checkpoint_.Has(output + ".weight");
    ASSIGN_OR_RETURN(weights_.embedding, LoadTable(only_output ? output : input));
    for (int index = 0; index < std::ssize(spec_.layers); ++index) {
      const std::string prefix = Cat("model.layers.", index, ".");
      LayerWeights& layer = weights_.layers.emplace_back();
      RETURN_IF_ERROR(LoadAttention(prefix, index, layer));
      RETURN_IF_ERROR(LoadMlp(prefix, spec_.layers[index].routed, layer));
      checkpoint_.Trim();
    }
    ASSIGN_OR_RETURN(weights_.final_gain, Upload(Gain("model.norm", spec_.width)));
    if (!spec_.tied_embeddings) {
      ASSIGN_OR_RETURN(weights_.unembedding, LoadTable(output));
    }
    return std::move(weights_);
  }

 private:
  absl::Status LoadAttention(const std::string& prefix, int index, LayerWeights& layer) {
    const std::string attention = prefix + "self_attn.";
    const Range heads = KvHeadsOf(spec_, index, shard_.rank, shard_.ranks);
    layer.kv_heads = heads.size();
    ASSIGN_OR_RETURN(const std::vector<float> gain, Gain(prefix + "input_layernorm", spec_.width));
    ASSIGN_OR_RETURN(layer.attention_gain, Upload(gain));
    ASSIGN_OR_RETURN(MatrixSource qkv, ReadQkv(attention, heads, gain));
    if (spec_.head_norms) RETURN_IF_ERROR(LoadHeadNorms(attention, layer));
    if (spec_.layers[index].indexed) {
      RETURN_IF_ERROR(LoadIndexer(attention + "indexer.", heads, qkv.experts[0], layer));
    } else if (checkpoint_.Has(attention + "indexer.q_proj.weight")) {
      return InvalidArgument("the weights of layer ", index,
                             " have an indexer, but layer_types calls ",
                             "it dense; check that config.json is this model's");
    }
    ASSIGN_OR_RETURN(layer.qkv, backend_.LoadMatrix(qkv));

    for (int rank = 0; rank < shard_.ranks; ++rank) {
      layer.attention_output.inputs.push_back(
          Times(KvHeadsOf(spec_, index, rank, shard_.ranks), spec_.GroupWidth()));
    }
    ASSIGN_OR_RETURN(const Linear output,
                     Read(attention + "o_proj", spec_.width, spec_.kv_heads * spec_.GroupWidth(),
                          spec_.output_bias));
    return LoadProjection({output.weights}, output.bias, layer.attention_output);
  }

  absl::StatusOr<MatrixSource> ReadQkv(const std::string& attention, Range heads,
                                       std::span<const float> input_gain) {
    ASSIGN_OR_RETURN(Linear q, ReadHeads(attention + "q_proj", heads, spec_.GroupWidth()));
    ASSIGN_OR_RETURN(Linear k, ReadHeads(attention + "k_proj", heads, spec_.head_size));
    ASSIGN_OR_RETURN(Linear v, ReadHeads(attention + "v_proj", heads, spec_.head_size));
    if (shard_.int8.kv && !spec_.head_norms) {
      for (Tensor* part : {&q.weights, &k.weights})
        *part = checkpoint_.Copy(*part, part->rows, part->columns);
      BalanceProjections(spec_, input_gain, {q.weights, q.bias}, {k.weights, k.bias});
    }
    MatrixSource qkv{.experts = {{q.weights, k.weights, v.weights}}, .int8 = shard_.int8.weights};
    for (const Linear* part : {&q, &k, &v}) {
      qkv.bias.insert(qkv.bias.end(), part->bias.begin(), part->bias.end());
    }
    return qkv;
  }

  absl::Status LoadHeadNorms(const std::string& attention, LayerWeights& layer) {
    ASSIGN_OR_RETURN(std::vector<float> query_gain, Gain(attention + "q_norm", spec_.head_size));
    ASSIGN_OR_RETURN(std::vector<float> key_gain, Gain(attention + "k_norm", spec_.head_size));
    if (shard_.int8.kv) BalanceGains(spec_, query_gain, key_gain);
    ASSIGN_OR_RETURN(layer.query_gain, Upload(query_gain));
    ASSIGN_OR_RETURN(layer.key_gain, Upload(key_gain));
    return absl::OkStatus();
  }

  // Its projections join those of the queries, keys and values.
  absl::Status LoadIndexer(const std::string& indexer, Range heads, std::vector<WeightTensor>& qkv,
                           LayerWeights& layer) {
    const int size = spec_.index_rule.index_size;
    ASSIGN_OR_RETURN(const Linear queries, ReadHeads(indexer + "q_proj", heads, size));
    ASSIGN_OR_RETURN(const Linear key, Read(indexer + "k_proj", size, spec_.width));
    if (heads.size() > 0) qkv.insert(qkv.end(), {queries.weights, key.weights});
    ASSIGN_OR_RETURN(layer.index_query_gain, Upload(Gain(indexer + "q_norm", size)));
    ASSIGN_OR_RETURN(layer.index_key_gain, Upload(Gain(indexer + "k_norm", size)));
    return absl::OkStatus();
  }

  absl::Status LoadMlp(const std::string& prefix, bool routed, LayerWeights& layer) {
    ASSIGN_OR_RETURN(layer.mlp_gain,
                     Upload(Gain(prefix + "post_attention_layernorm", spec_.width)));
    std::vector<Mlp> mlps;
    if (routed) {
      RETURN_IF_ERROR(LoadRouter(prefix + "mlp.gate", layer));
      ASSIGN_OR_RETURN(mlps, ReadExperts(prefix + "mlp."));
    } else {
      ASSIGN_OR_RETURN(mlps.emplace_back(), ReadMlp(prefix + "mlp.", spec_.mlp_width));
    }
    layer.down.routed = routed;
    layer.down.inputs = SplitColumns(mlps[0].gate.rows, shard_.ranks);
    const Range mine = layer.down.inputs[shard_.rank];
    MatrixSource gate_and_up{.gating = spec_.gating, .int8 = shard_.int8.weights};
    std::vector<Tensor> downs;
    for (const Mlp& mlp : mlps) {
      gate_and_up.experts.push_back({mlp.gate.Rows(mine), mlp.up.Rows(mine)});
      downs.push_back(mlp.down);
    }
    ASSIGN_OR_RETURN(layer.gate_and_up, backend_.LoadMatrix(gate_and_up));
    return LoadProjection(downs, {}, layer.down);
  }

  absl::Status LoadRouter(const std::string& name, LayerWeights& layer) {
    const int experts = spec_.routing.routed;
    ASSIGN_OR_RETURN(const Linear router, Read(name, experts, spec_.width));
    ASSIGN_OR_RETURN(layer.router, backend_.LoadMatrix({.experts = {{router.weights}}}));
    if (spec_.router_bias) {
      ASSIGN_OR_RETURN(layer.router_bias,
                       Upload(checkpoint_.Vector(name + ".e_score_correction_bias", experts)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Mlp>> ReadExperts(const std::string& prefix) {
    const int width = spec_.expert_width;
    std::vector<Mlp> experts;
    for (int expert = 0; expert < spec_.routing.routed; ++expert) {
      ASSIGN_OR_RETURN(experts.emplace_back(), ReadExpert(prefix + "experts.", expert));
    }
    if (spec_.shared_width == 0) return experts;
    ASSIGN_OR_RETURN(const Mlp shared, ReadMlp(prefix + "shared_experts.", spec_.shared_width));
    // An MLP is a sum over its hidden units, to which units of zeros add nothing.
    for (int first = 0; first < spec_.shared_width; first += width) {
      const Range units{first, std::min(first + width, spec_.shared_width)};
      Mlp piece{shared.gate.Rows(units), shared.up.Rows(units), shared.down.Columns(units)};
      if (units.size() < width) {
        piece = {checkpoint_.Copy(piece.gate, width, spec_.width),
                 checkpoint_.Copy(piece.up, width, spec_.width),
                 checkpoint_.Copy(piece.down, spec_.width, width)};
      }
      experts.push_back(piece);
    }
    return experts;
  }

  absl::StatusOr<Mlp> ReadExpert(const std::string& prefix, int expert) {
    const int hidden = spec_.expert_width;
    if (!checkpoint_.Has(prefix + "gate_up_proj")) return ReadMlp(Cat(prefix, expert, "."), hidden);
    const auto own = [&](const char* name, int rows, int columns) {
      return checkpoint_.Stacked(prefix + name, expert, spec_.routing.routed, rows, columns);
    };
    ASSIGN_OR_RETURN(const Tensor both, own("gate_up_proj", 2 * hidden, spec_.width));
    ASSIGN_OR_RETURN(const Tensor down, own("down_proj", spec_.width, hidden));
    return Unfuse(both, down);
  }

  absl::StatusOr<Mlp> ReadMlp(const std::string& prefix, int hidden) {
    if (checkpoint_.Has(prefix + "gate_up_proj.weight")) {
      ASSIGN_OR_RETURN(const Linear both, Read(prefix + "gate_up_proj", 2 * hidden, spec_.width));
      ASSIGN_OR_RETURN(const Linear down, Read(prefix + "down_proj", spec_.width, hidden));
      return Unfuse(both.weights, down.weights);
    }
    ASSIGN_OR_RETURN(const Linear gate, Read(prefix + "gate_proj", hidden, spec_.width));
    ASSIGN_OR_RETURN(const Linear up, Read(prefix + "up_proj", hidden, spec_.width));
    ASSIGN_OR_RETURN(const Linear down, Read(prefix + "down_proj", spec_.width, hidden));
    return Mlp{gate.weights, up.weights, down.weights};
  }

  static Mlp Unfuse(Tensor both, Tensor down) {
    return {both.Rows(Share(both.rows, 0, 2)), both.Rows(Share(both.rows, 1, 2)), down};
  }

  // `wholes` has a matrix for each expert.
  absl::Status LoadProjection(const std::vector<Tensor>& wholes, const std::vector<float>& bias,
                              Projection& projection) {
    const bool sums = weights_.sums_over_ranks;
    const Range outputs = sums ? Range{0, spec_.width} : weights_.width[shard_.rank];
    MatrixSource source{.int8 = shard_.int8.weights};
    for (const Tensor& whole : wholes) {
      source.experts.push_back(
          {sums ? whole.Columns(projection.inputs[shard_.rank]) : whole.Rows(outputs)});
    }
    if (!sums || shard_.rank == 0) source.bias = PartOf(bias, outputs);
    ASSIGN_OR_RETURN(projection.matrix, backend_.LoadMatrix(source));
    return absl::OkStatus();
  }

  absl::StatusOr<Matrix> LoadTable(const std::string& name) {
    ASSIGN_OR_RETURN(const Linear table, Read(name, spec_.vocabulary, spec_.width));
    return backend_.LoadMatrix({.experts = {{table.weights.Rows(weights_.vocabulary[shard_.rank])}},
                                .int8 = shard_.int8.weights});
  }

  absl::StatusOr<Linear> Read(const std::string& name, int outputs, int inputs,
                              bool biased = false) {
    Linear linear;
    ASSIGN_OR_RETURN(linear.weights, checkpoint_.Matrix(name + ".weight", outputs, inputs));
    if (biased) {
      ASSIGN_OR_RETURN(linear.bias, checkpoint_.Vector(name + ".bias", outputs));
    }
    return linear;
  }

  // Of a projection with `width` outputs for each KV head.
  absl::StatusOr<Linear> ReadHeads(const std::string& name, Range heads, int width) {
    ASSIGN_OR_RETURN(const Linear whole,
                     Read(name, spec_.kv_heads * width, spec_.width, spec_.qkv_bias));
    return Linear{whole.weights.Rows(Times(heads, width)), PartOf(whole.bias, Times(heads, width))};
  }

  static std::vector<float> PartOf(const std::vector<float>& bias, Range outputs) {
    return bias.empty() ? bias
                        : std::vector(bias.begin() + outputs.begin, bias.begin() + outputs.end);
  }

  absl::StatusOr<std::vector<float>> Gain(const std::string& name, int size) {
    ASSIGN_OR_RETURN(std::vector<float> gain, checkpoint_.Vector(name + ".weight", size));
    for (float& each : gain) each += spec_.gain_offset;
    return gain;
  }

  absl::StatusOr<Buffer> Upload(const absl::StatusOr<std::vector<float>>& numbers) {
    RETURN_IF_ERROR(numbers.status());
    const size_t bytes = numbers->size() * sizeof(float);
    ASSIGN_OR_RETURN(Buffer buffer, backend_.Allocate(bytes));
    backend_.Upload(buffer.get(), numbers->data(), bytes);
    return buffer;
  }

  const ModelSpec& spec_;
  Checkpoint& checkpoint_;
  Backend& backend_;
  Shard shard_;
  Weights weights_;
};

}  // namespace

absl::StatusOr<Weights> LoadWeights(const ModelSpec& spec, Checkpoint& checkpoint, Backend& backend,
                                    const Shard& shard) {
  return Loader(spec, checkpoint, backend, shard).Load();
}

}  // namespace longleaf
