#include "worker/model/model.h"

#include "base/status.h"

namespace longleaf {
namespace {

const float* Floats(const Buffer& buffer) { return reinterpret_cast<const float*>(buffer.get()); }

// The same bytes, as numbers of another type.
Tensor Reinterpret(Tensor tensor, DType type) {
  const int ratio = SizeOf(tensor.type) / SizeOf(type);
  return {tensor.data, type, tensor.rows, tensor.columns * ratio, tensor.stride * ratio};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Model::Create(ModelSpec spec, Weights weights,
                                                     Backend& backend, DType type, int rows,
                                                     int logit_rows) {
  const int width = spec.width;
  const int attended = spec.kv_heads * spec.GroupWidth();
  const int qkv = spec.QkvWidth({.indexed = true}, spec.kv_heads);
  const int hidden = spec.mlp_width;
  const int vocabulary = spec.vocabulary;
  RETURN_IF_ERROR(backend.Reserve(
      {rows, logit_rows, std::max({width, qkv, hidden, spec.expert_width, spec.routing.routed}),
       vocabulary}));

  std::unique_ptr<Model> model(new Model(std::move(spec), std::move(weights), backend));
  ASSIGN_OR_RETURN(model->residual_, model->Allocate(DType::kF32, rows, width));
  ASSIGN_OR_RETURN(model->delta_, model->Allocate(DType::kF32, rows, width));
  ASSIGN_OR_RETURN(model->normed_, model->Allocate(type, rows, width));
  ASSIGN_OR_RETURN(model->qkv_, model->Allocate(DType::kF32, rows, qkv));
  ASSIGN_OR_RETURN(model->attended_, model->Allocate(type, rows, attended));
  ASSIGN_OR_RETURN(model->hidden_, model->Allocate(type, rows, hidden));
  ASSIGN_OR_RETURN(model->picked_residual_, model->Allocate(DType::kF32, logit_rows, width));
  ASSIGN_OR_RETURN(model->picked_attended_, model->Allocate(type, logit_rows, attended));
  ASSIGN_OR_RETURN(model->logits_, model->Allocate(DType::kF32, logit_rows, vocabulary));
  if (model->spec_.routing.routed > 0) RETURN_IF_ERROR(model->AllocateForExperts(type, rows));
  return model;
}

int64_t Model::RowBytes(const ModelSpec& spec, DType type) {
  const int64_t choices = spec.routing.routed > 0 ? spec.routing.choices() : 0;
  const int64_t wide = (2 + choices) * spec.width + spec.QkvWidth({.indexed = true}, spec.kv_heads);
  const int64_t narrow =
      spec.width + spec.kv_heads * spec.GroupWidth() + spec.mlp_width + choices * spec.expert_width;
  return wide * SizeOf(DType::kF32) + narrow * SizeOf(type);
}

absl::Status Model::AllocateForExperts(DType type, int rows) {
  const Routing& routing = spec_.routing;
  const int choices = rows * routing.choices();
  const int outputs = weights_.sums_over_ranks ? spec_.width : weights_.width[weights_.rank].size();
  ASSIGN_OR_RETURN(router_logits_, Allocate(DType::kF32, rows, routing.routed));
  ASSIGN_OR_RETURN(expert_hidden_, Allocate(type, choices, spec_.expert_width));
  ASSIGN_OR_RETURN(expert_outputs_, Allocate(DType::kF32, choices, outputs));
  ASSIGN_OR_RETURN(const Tensor lists,
                   Allocate(DType::kF32, 4, std::max(choices, routing.experts() + 1)));
  routes_ = {routing.choices(), lists.Row<int32_t>(0), lists.Row<float>(1), lists.Row<int32_t>(2),
             lists.Row<int32_t>(3)};
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Model::Allocate(DType type, int rows, int columns) {
  // On a CPU, an odd number of cache lines puts the rows of a tile in different sets. On a GPU, a
  // collective would have to copy rows with gaps between them.
  constexpr int64_t kLine = 64;
  const int64_t lines = CeilDiv<int64_t>(columns * SizeOf(type), kLine);
  const int64_t row_bytes = (backend_.info().is_host ? lines | 1 : lines) * kLine;
  ASSIGN_OR_RETURN(memory_.emplace_back(), backend_.Allocate(rows * row_bytes));
  return Tensor{memory_.back().get(), type, rows, columns, row_bytes / SizeOf(type)};
}

void Model::Forward(const Pass& pass) {
  const Range rows{0, pass.batches[0].row_count};
  Tensor residual = residual_.Rows(rows);
  Tensor x = normed_.Rows(rows);
  Tensor attended = attended_.Rows(rows);
  const Range vocabulary = weights_.vocabulary[weights_.rank];

  for (size_t pool = 0; pool < pass.pools.size(); ++pool) {
    pass.pools[pool]->Prepare(pass.batches[pool]);
  }
  backend_.Embed(pass.batches[0].rows, weights_.embedding, vocabulary.begin, residual);
  // One rank gives a row of the table, and the others zeros.
  const bool bf16_table = x.type == DType::kBF16 && !weights_.embedding.format.quantized();
  bf16_table ? pass.group.AllReduceInBf16(residual) : pass.group.AllReduce(residual);

  PartialSums delta;  // A block's output, which the next norm adds to the residual.
  for (int index = 0; index < std::ssize(weights_.layers); ++index) {
    const LayerWeights& layer = weights_.layers[index];
    backend_.AddAndNorm(residual, {delta}, Floats(layer.attention_gain), spec_.epsilon, x);
    Attend(pass, index, x, attended);
    // All keys and values are now written, so the rest serves only the logits.
    if (&layer == &weights_.layers.back()) {
      if (pass.pick_count == 0) return;
      residual = Pick(pass, residual, picked_residual_);
      attended = Pick(pass, attended, picked_attended_);
      x.rows = pass.pick_count;
    }
    delta = Project(pass.group, layer.attention_output, attended);
    backend_.AddAndNorm(residual, {delta}, Floats(layer.mlp_gain), spec_.epsilon, x);
    delta = FeedForward(pass, layer, x);
    ++layers_launched_;
  }

  const Tensor logits = Logits(pass.pick_count);
  backend_.AddAndNorm(residual, {delta}, Floats(weights_.final_gain), spec_.epsilon, x);
  backend_.Multiply(x, spec_.tied_embeddings ? weights_.embedding : weights_.unembedding,
                    logits.Columns(vocabulary));
  pass.group.Gather(logits, weights_.vocabulary);
}

Tensor Model::Pick(const Pass& pass, Tensor from, Tensor room) {
  if (pass.picks == nullptr) return from;
  const Tensor to = room.Rows({0, pass.pick_count});
  backend_.PickRows(Reinterpret(from, normed_.type), pass.picks, Reinterpret(to, normed_.type));
  return to;
}

void Model::Attend(const Pass& pass, int index, Tensor x, Tensor attended) {
  const LayerWeights& layer = weights_.layers[index];
  if (layer.kv_heads == 0) return;
  const auto [pool, first_slice] = pass.layers[index];
  const AttentionLayer slices{.first_slice = first_slice,
                              .heads = layer.kv_heads,
                              .query_gain = Floats(layer.query_gain),
                              .key_gain = Floats(layer.key_gain),
                              .epsilon = spec_.epsilon,
                              .index_query_gain = Floats(layer.index_query_gain),
                              .index_key_gain = Floats(layer.index_key_gain)};
  const Tensor qkv = qkv_.Rows({0, x.rows}).Columns({0, layer.qkv.outputs});
  pass.pools[pool]->Write(pass.batches[pool], slices, backend_.MultiplyInParts(x, layer.qkv, qkv));
  pass.pools[pool]->Attend(pass.batches[pool], slices,
                           attended.Columns(layer.attention_output.inputs[weights_.rank]));
}

PartialSums Model::FeedForward(const Pass& pass, const LayerWeights& layer, Tensor x) {
  const Range mine = layer.down.inputs[weights_.rank];
  const Tensor hidden = layer.down.routed ? expert_hidden_.Rows({0, x.rows * routes_.per_row})
                                          : hidden_.Rows({0, x.rows});
  if (layer.down.routed) {
    const Tensor logits = router_logits_.Rows({0, x.rows});
    backend_.Multiply(x, layer.router, logits);
    // Route asks only which rows are padding, and padding comes last among picked rows too.
    backend_.Route(pass.batches[0].rows, logits, spec_.routing, {Floats(layer.router_bias)},
                   routes_);
    backend_.MultiplyRouted(x, layer.gate_and_up, routes_, hidden.Columns(mine));
  } else {
    backend_.Multiply(x, layer.gate_and_up, hidden.Columns(mine));
  }
  return Project(pass.group, layer.down, hidden);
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
