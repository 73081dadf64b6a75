#include "worker/model/model.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

const float* Floats(const Buffer& buffer) { return reinterpret_cast<const float*>(buffer.get()); }

// The same bytes, as numbers of another type.
Tensor Reinterpret(Tensor tensor, DType type) {
  const int ratio = SizeOf(tensor.type) / SizeOf(type);
  return {tensor.data, type, tensor.rows, tensor.columns * ratio, tensor.stride * ratio};
}

// The most columns that any layer needs.
struct Widths {
  explicit Widths(const ModelSpec& spec) {
    for (const LayerSpec& layer : spec.layers) {
      qkv = std::max(qkv, spec.QkvWidth(layer.attention));
      attended = std::max(attended, layer.attention.QueryWidth());
      if (layer.has_mlp()) hidden = spec.mlp_width;
      if (layer.feed_forward == FeedForwardKind::kBoth) both = spec.width;
    }
  }

  int qkv = 0;
  int attended = 0;
  int hidden = 0;
  int both = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Model::Create(ModelSpec spec, Weights weights,
                                                     Backend& backend, DType type, int rows,
                                                     int logit_rows) {
  const int width = spec.width;
  const auto [qkv, attended, hidden, both] = Widths(spec);
  const int vocabulary = spec.vocabulary;
  RETURN_IF_ERROR(backend.Reserve(
      {rows, logit_rows,
       std::max({width, qkv, hidden, spec.experts.width, spec.experts.routing.routed}),
       vocabulary}));

  std::unique_ptr<Model> model(new Model(std::move(spec), std::move(weights), backend));
  ASSIGN_OR_RETURN(model->residual_, model->Allocate(DType::kF32, rows, width));
  ASSIGN_OR_RETURN(model->delta_, model->Allocate(DType::kF32, rows, width));
  ASSIGN_OR_RETURN(model->normed_, model->Allocate(type, rows, width));
  ASSIGN_OR_RETURN(model->qkv_, model->Allocate(DType::kF32, rows, qkv));
  ASSIGN_OR_RETURN(model->attended_, model->Allocate(type, rows, attended));
  ASSIGN_OR_RETURN(model->hidden_, model->Allocate(type, rows, hidden));
  ASSIGN_OR_RETURN(model->both_, model->Allocate(DType::kF32, rows, both));
  ASSIGN_OR_RETURN(model->picked_residual_, model->Allocate(DType::kF32, logit_rows, width));
  ASSIGN_OR_RETURN(model->picked_attended_, model->Allocate(type, logit_rows, attended));
  ASSIGN_OR_RETURN(model->logits_, model->Allocate(DType::kF32, logit_rows, vocabulary));
  if (model->spec_.experts.routing.routed > 0)
    RETURN_IF_ERROR(model->AllocateForExperts(type, rows));
  return model;
}

int64_t Model::RowBytes(const ModelSpec& spec, DType type) {
  const auto [qkv, attended, hidden, both] = Widths(spec);
  const int64_t choices = spec.experts.routing.choices();
  const int64_t wide = (2 + choices) * spec.width + qkv + both;
  const int64_t narrow = spec.width + attended + hidden + choices * spec.experts.width;
  return wide * SizeOf(DType::kF32) + narrow * SizeOf(type);
}

absl::Status Model::AllocateForExperts(DType type, int rows) {
  const Routing& routing = spec_.experts.routing;
  const int choices = rows * routing.choices();
  const int outputs = weights_.sums_over_ranks ? spec_.width : weights_.width[weights_.rank].size();
  ASSIGN_OR_RETURN(router_logits_, Allocate(DType::kF32, rows, routing.routed));
  ASSIGN_OR_RETURN(expert_hidden_, Allocate(type, choices, spec_.experts.width));
  ASSIGN_OR_RETURN(expert_outputs_, Allocate(DType::kF32, choices, outputs));
  ASSIGN_OR_RETURN(const Tensor lists,
                   Allocate(DType::kF32, 4, std::max(choices, routing.experts() + 1)));
  routes_ = {routing.choices(), lists.Row<int32_t>(0), lists.Row<float>(1), lists.Row<int32_t>(2),
             lists.Row<int32_t>(3)};
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Model::Allocate(DType type, int rows, int columns) {
  if (columns == 0) return Tensor();
  // On a CPU, an odd number of cache lines puts the rows of a tile in different sets. On a GPU, a
  // collective would have to copy rows with gaps between them.
  constexpr int64_t kLine = 64;
  const int64_t lines = CeilDiv<int64_t>(columns * SizeOf(type), kLine);
  const int64_t row_bytes = (backend_.info().is_host ? lines | 1 : lines) * kLine;
  ASSIGN_OR_RETURN(memory_.emplace_back(), backend_.Allocate(rows * row_bytes));
  return Tensor{memory_.back().get(), type, rows, columns, row_bytes / SizeOf(type)};
}

void Model::Forward(const Pass& pass) {
  for (size_t pool = 0; pool < pass.pools.size(); ++pool) {
    pass.pools[pool]->Prepare(pass.batches[pool]);
  }
  Stream stream = Embed(pass);
  for (int index = 0; index < std::ssize(spec_.layers); ++index) Layer(pass, index, stream);
  if (pass.pick_count > 0) Unembed(pass, stream);
}

Model::Stream Model::Embed(const Pass& pass) {
  const Tensor residual = residual_.Rows({0, pass.batches[0].row_count});
  backend_.Embed(pass.batches[0].rows, weights_.embedding, weights_.vocabulary[weights_.rank].begin,
                 residual);
  // One rank gives a row of the table, and the others zeros.
  const bool in_bf16 = normed_.type == DType::kBF16;
  in_bf16 && !weights_.embedding.format.quantized() ? pass.group.AllReduceInBf16(residual)
                                                    : pass.group.AllReduce(residual);
  // Gemma was trained with its scale rounded so.
  const float scale =
      in_bf16 ? static_cast<float>(BF16(spec_.embedding_scale)) : spec_.embedding_scale;
  return {residual, {.stream_scale = scale}};
}

void Model::Layer(const Pass& pass, int index, Stream& stream) {
  const LayerWeights& layer = weights_.layers[index];
  Tensor attended = Attend(pass, index, Norm(stream, layer.attention.gain));
  // All keys and values are now written, so the rest serves only the logits.
  if (&layer == &weights_.layers.back()) {
    if (pass.pick_count == 0) return;
    stream.residual = Pick(pass, stream.residual, picked_residual_);
    attended = Pick(pass, attended, picked_attended_);
  }
  stream.pending = {Project(pass.group, layer.attention.output, attended),
                    Floats(layer.attention.post_gain), spec_.branch_scale};
  stream.pending = {FeedForward(pass, index, stream), Floats(layer.post_gain), spec_.branch_scale,
                    layer.scalar};
  ++layers_launched_;
}

void Model::Unembed(const Pass& pass, Stream& stream) {
  const Tensor logits = Logits(pass.pick_count);
  const Tensor mine = logits.Columns(weights_.vocabulary[weights_.rank]);
  backend_.Multiply(Norm(stream, weights_.final_gain),
                    spec_.tied_embeddings ? weights_.embedding : weights_.unembedding, mine);
  if (spec_.logit_cap > 0) backend_.SoftCap(mine, spec_.logit_cap);
  pass.group.Gather(logits, weights_.vocabulary);
}

Tensor Model::Norm(Stream& stream, const Buffer& gain) {
  const Tensor x = normed_.Rows({0, stream.residual.rows});
  backend_.AddAndNorm(stream.residual, std::exchange(stream.pending, {}), Floats(gain),
                      spec_.epsilon, x);
  return x;
}

Tensor Model::Pick(const Pass& pass, Tensor from, Tensor room) {
  if (pass.picks == nullptr) return from;
  const Tensor to = room.Rows({0, pass.pick_count}).Columns({0, from.columns});
  backend_.PickRows(Reinterpret(from, normed_.type), pass.picks, Reinterpret(to, normed_.type));
  return to;
}

Tensor Model::Attend(const Pass& pass, int index, Tensor x) {
  const AttentionSpec& spec = spec_.layers[index].attention;
  const AttentionWeights& weights = weights_.layers[index].attention;
  const Tensor attended = attended_.Rows({0, x.rows}).Columns({0, spec.QueryWidth()});
  if (weights.kv_heads == 0) return attended;
  const auto [pool, first_slice] = pass.layers[index];
  const AttentionLayer slices{.first_slice = first_slice,
                              .heads = weights.kv_heads,
                              .query_gain = Floats(weights.query_gain),
                              .key_gain = Floats(weights.key_gain),
                              .epsilon = spec_.epsilon,
                              .index_query_gain = Floats(weights.index_query_gain),
                              .index_key_gain = Floats(weights.index_key_gain),
                              .query_scale = spec.query_scale,
                              .norms_values = spec.value_norm,
                              .sink_logits = Floats(weights.sink_logits)};
  const Tensor qkv = qkv_.Rows({0, x.rows}).Columns({0, weights.qkv.outputs});
  pass.pools[pool]->Write(pass.batches[pool], slices,
                          backend_.MultiplyInParts(x, weights.qkv, qkv));
  pass.pools[pool]->Attend(pass.batches[pool], slices,
                           attended.Columns(weights.output.inputs[weights_.rank]));
  return attended;
}

PartialSums Model::FeedForward(const Pass& pass, int index, Stream& stream) {
  const LayerWeights& layer = weights_.layers[index];
  if (!spec_.layers[index].has_experts()) return Mlp(pass, layer.mlp, stream);
  if (!spec_.layers[index].has_mlp()) return Experts(pass, layer, stream);
  const Tensor sum = both_.Rows({0, stream.residual.rows});
  const auto add = [&](const Branch& branch) {
    backend_.AddAndNorm(sum, branch, nullptr, spec_.epsilon, {});
  };
  add({.output = Mlp(pass, layer.mlp, stream),
       .gain = Floats(layer.mlp.post_gain),
       .starts_stream = true});
  add({.output = Experts(pass, layer, stream), .gain = Floats(layer.experts.post_gain)});
  return sum;
}

PartialSums Model::Mlp(const Pass& pass, const MlpWeights& mlp, Stream& stream) {
  const Tensor x = Norm(stream, mlp.gain);
  const Tensor hidden = hidden_.Rows({0, x.rows});
  backend_.Multiply(x, mlp.gate_and_up, hidden.Columns(mlp.down.inputs[weights_.rank]));
  return Project(pass.group, mlp.down, hidden);
}

PartialSums Model::Experts(const Pass& pass, const LayerWeights& layer, Stream& stream) {
  const RouterWeights& router = layer.router;
  const MlpWeights& experts = layer.experts;
  Tensor x = Norm(stream, router.gain ? router.gain : experts.gain);
  const Tensor logits = router_logits_.Rows({0, x.rows});
  backend_.Multiply(x, router.matrix, logits);
  // Route asks only which rows are padding, and padding comes last among picked rows too.
  backend_.Route(pass.batches[0].rows, logits, spec_.experts.routing,
                 {Floats(router.choice_bias), Floats(router.expert_scales)}, routes_);
  if (router.gain) x = Norm(stream, experts.gain);
  const Tensor hidden = expert_hidden_.Rows({0, x.rows * routes_.per_row});
  backend_.MultiplyRouted(x, experts.gate_and_up, routes_,
                          hidden.Columns(experts.down.inputs[weights_.rank]));
  return Project(pass.group, experts.down, hidden);
}

PartialSums Model::Project(Collective& group, const Projection& projection, Tensor input) {
  const Tensor output =
      delta_.Rows({0, projection.routed ? input.rows / routes_.per_row : input.rows});
  // With no collective in between, the next norm can add the parts.
  if (projection.inputs.size() == 1 && !projection.routed) {
    return backend_.MultiplyInParts(input, projection.matrix, output);
  }
  const auto multiply = [&](Tensor from, Tensor to) {
    if (!projection.routed) return backend_.Multiply(from, projection.matrix, to);
    const Tensor parts = expert_outputs_.Rows({0, from.rows});
    backend_.MultiplyRouted(from, projection.matrix, routes_, parts);
    backend_.SumRouted(parts, routes_, to);
  };
  if (weights_.sums_over_ranks) {
    multiply(input.Columns(projection.inputs[weights_.rank]), output);
    group.AllReduce(output);
  } else {
    group.AllGather(input, projection.inputs);
    multiply(input, output.Columns(weights_.width[weights_.rank]));
    group.AllGather(output, weights_.width);
  }
  return output;
}

}  // namespace longleaf
