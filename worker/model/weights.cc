#include "worker/model/weights.h"

#include "base/status.h"
#include "worker/model/sharding.h"

namespace longleaf {
namespace {

Range Times(Range range, int factor) { return {range.begin * factor, range.end * factor}; }

class Loader {
 public:
  Loader(const ModelSpec& spec, Checkpoint& checkpoint, Backend& backend, int rank, int ranks)
      : spec_(spec),
        checkpoint_(checkpoint),
        backend_(backend),
        rank_(rank),
        ranks_(ranks),
        weights_{.rank = rank,
                 .sums_over_ranks = !backend.info().exact,
                 .width = SplitColumns(spec.width, ranks),
                 .vocabulary = SplitColumns(spec.vocabulary, ranks)} {}

  absl::StatusOr<Weights> Load() && {
    if (const std::string surplus = Cat("model.layers.", spec_.layers.size());
        checkpoint_.Has(surplus + ".input_layernorm.weight")) {
      return InvalidArgument("the weights have ", surplus, ", but num_hidden_layers is ",
                             spec_.layers.size(), "; check that config.json is this model's");
    }
    // Either name will do for tied weights, and a file may have both.
    const std::string input = "model.embed_tokens.weight";
    const std::string output = "lm_head.weight";
    const bool only_output =
        spec_.tied_embeddings && !checkpoint_.Has(input) && checkpoint_.Has(output);
    ASSIGN_OR_RETURN(weights_.embedding, Table(only_output ? output : input));
    for (int index = 0; index < std::ssize(spec_.layers); ++index) {
      const std::string prefix = Cat("model.layers.", index, ".");
      LayerWeights& layer = weights_.layers.emplace_back();
      RETURN_IF_ERROR(Attention(prefix, index, layer));
      RETURN_IF_ERROR(Mlp(prefix, layer));
      checkpoint_.Trim();
    }
    ASSIGN_OR_RETURN(weights_.final_gain, Gain("model.norm", spec_.width));
    if (!spec_.tied_embeddings) {
      ASSIGN_OR_RETURN(weights_.unembedding, Table(output));
    }
    return std::move(weights_);
  }

 private:
  absl::Status Attention(const std::string& prefix, int index, LayerWeights& layer) {
    const std::string attention = prefix + "self_attn.";
    const Range heads = KvHeadsOf(spec_, index, rank_, ranks_);
    layer.kv_heads = heads.size();
    ASSIGN_OR_RETURN(layer.attention_gain, Gain(prefix + "input_layernorm", spec_.width));

    std::vector<Tensor> parts;
    std::vector<float> bias;
    for (const auto& [name, width] : {std::pair("q_proj", spec_.GroupWidth()),
                                      {"k_proj", spec_.head_size},
                                      {"v_proj", spec_.head_size}}) {
      const int outputs = spec_.kv_heads * width;
      ASSIGN_OR_RETURN(const Tensor whole, Linear(attention + name, outputs, spec_.width));
      parts.push_back(whole.Rows(Times(heads, width)));
      if (spec_.qkv_bias) {
        RETURN_IF_ERROR(AppendBias(attention + name, outputs, Times(heads, width), bias));
      }
    }
    ASSIGN_OR_RETURN(layer.qkv, backend_.LoadMatrix(parts, bias));
    if (spec_.head_norms) {
      ASSIGN_OR_RETURN(layer.query_gain, Gain(attention + "q_norm", spec_.head_size));
      ASSIGN_OR_RETURN(layer.key_gain, Gain(attention + "k_norm", spec_.head_size));
    }

    for (int rank = 0; rank < ranks_; ++rank) {
      layer.attention_output.inputs.push_back(
          Times(KvHeadsOf(spec_, index, rank, ranks_), spec_.GroupWidth()));
    }
    return Project(attention + "o_proj", spec_.kv_heads * spec_.GroupWidth(), spec_.output_bias,
                   layer.attention_output);
  }

  absl::Status Mlp(const std::string& prefix, LayerWeights& layer) {
    ASSIGN_OR_RETURN(layer.mlp_gain, Gain(prefix + "post_attention_layernorm", spec_.width));
    layer.down.inputs = SplitColumns(spec_.mlp_width, ranks_);
    const Range mine = layer.down.inputs[rank_];
    ASSIGN_OR_RETURN(const Tensor gate,
                     Linear(prefix + "mlp.gate_proj", spec_.mlp_width, spec_.width));
    ASSIGN_OR_RETURN(const Tensor up, Linear(prefix + "mlp.up_proj", spec_.mlp_width, spec_.width));
    ASSIGN_OR_RETURN(layer.gate_and_up, backend_.LoadGatedMatrix(gate.Rows(mine), up.Rows(mine)));
    return Project(prefix + "mlp.down_proj", spec_.mlp_width, false, layer.down);
  }

  absl::Status Project(const std::string& name, int inputs, bool biased, Projection& projection) {
    ASSIGN_OR_RETURN(const Tensor whole, Linear(name, spec_.width, inputs));
    const bool sums = weights_.sums_over_ranks;
    const Range outputs = sums ? Range{0, spec_.width} : weights_.width[rank_];
    const Tensor part = sums ? whole.Columns(projection.inputs[rank_]) : whole.Rows(outputs);
    std::vector<float> bias;
    if (biased && (!sums || rank_ == 0)) {
      RETURN_IF_ERROR(AppendBias(name, spec_.width, outputs, bias));
    }
    ASSIGN_OR_RETURN(projection.matrix, backend_.LoadMatrix({&part, 1}, bias));
    return absl::OkStatus();
  }

  absl::StatusOr<Matrix> Table(const std::string& name) {
    ASSIGN_OR_RETURN(const Tensor whole, checkpoint_.Matrix(name, spec_.vocabulary, spec_.width));
    const Tensor part = whole.Rows(weights_.vocabulary[rank_]);
    return backend_.LoadMatrix({&part, 1}, {});
  }

  absl::StatusOr<Tensor> Linear(const std::string& name, int outputs, int inputs) {
    return checkpoint_.Matrix(name + ".weight", outputs, inputs);
  }

  absl::Status AppendBias(const std::string& name, int size, Range part, std::vector<float>& bias) {
    ASSIGN_OR_RETURN(const std::vector<float> whole, checkpoint_.Vector(name + ".bias", size));
    bias.insert(bias.end(), whole.begin() + part.begin, whole.begin() + part.end);
    return absl::OkStatus();
  }

  absl::StatusOr<Buffer> Gain(const std::string& name, int size) {
    ASSIGN_OR_RETURN(const std::vector<float> gain, checkpoint_.Vector(name + ".weight", size));
    ASSIGN_OR_RETURN(Buffer buffer, backend_.Allocate(size * sizeof(float)));
    backend_.Upload(buffer.get(), gain.data(), size * sizeof(float));
    return buffer;
  }

  const ModelSpec& spec_;
  Checkpoint& checkpoint_;
  Backend& backend_;
  int rank_;
  int ranks_;
  Weights weights_;
};

}  // namespace

absl::StatusOr<Weights> LoadWeights(const ModelSpec& spec, Checkpoint& checkpoint, Backend& backend,
                                    int rank, int ranks) {
  return Loader(spec, checkpoint, backend, rank, ranks).Load();
}

}  // namespace longleaf
