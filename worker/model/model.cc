#include "worker/model/model.h"

#include "base/status.h"

namespace longleaf {
namespace {

const float* Floats(const Buffer& buffer) { return reinterpret_cast<const float*>(buffer.get()); }

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Model::Create(ModelSpec spec, Weights weights,
                                                     Backend& backend, DType type, int rows,
                                                     int logit_rows) {
  const int width = spec.width;
  const int attended = spec.kv_heads * spec.GroupWidth();
  const int qkv = attended + 2 * spec.kv_heads * spec.head_size;
  const int hidden = spec.mlp_width;
  const int vocabulary = spec.vocabulary;
  RETURN_IF_ERROR(backend.Reserve({rows, logit_rows, std::max({width, qkv, hidden}), vocabulary}));

  std::unique_ptr<Model> model(new Model(std::move(spec), std::move(weights), backend));
  ASSIGN_OR_RETURN(model->residual_, model->Allocate(DType::kF32, rows, width));
  ASSIGN_OR_RETURN(model->delta_, model->Allocate(DType::kF32, rows, width));
  ASSIGN_OR_RETURN(model->normed_, model->Allocate(type, rows, width));
  ASSIGN_OR_RETURN(model->qkv_, model->Allocate(DType::kF32, rows, qkv));
  ASSIGN_OR_RETURN(model->attended_, model->Allocate(type, rows, attended));
  ASSIGN_OR_RETURN(model->hidden_, model->Allocate(type, rows, hidden));
  ASSIGN_OR_RETURN(model->picked_, model->Allocate(type, logit_rows, width));
  ASSIGN_OR_RETURN(model->logits_, model->Allocate(DType::kF32, logit_rows, vocabulary));
  return model;
}

absl::StatusOr<Tensor> Model::Allocate(DType type, int rows, int columns) {
  // An odd number of cache lines, so that the rows of a tile fall in different sets.
  const int line = backend_.info().is_host ? 64 : 128;
  const int64_t row_bytes = (CeilDiv(columns * SizeOf(type), line) | 1) * int64_t{line};
  ASSIGN_OR_RETURN(memory_.emplace_back(), backend_.Allocate(rows * row_bytes));
  return Tensor{memory_.back().get(), type, rows, columns, row_bytes / SizeOf(type)};
}

void Model::Forward(const Pass& pass) {
  const Range rows{0, pass.batches[0].row_count};
  const Tensor residual = residual_.Rows(rows);
  const Tensor delta = delta_.Rows(rows);
  const Tensor x = normed_.Rows(rows);
  const Tensor attended = attended_.Rows(rows);
  const Tensor hidden = hidden_.Rows(rows);
  const Range vocabulary = weights_.vocabulary[weights_.rank];

  for (size_t pool = 0; pool < pass.pools.size(); ++pool) {
    pass.pools[pool]->Prepare(pass.batches[pool]);
  }
  backend_.Embed(pass.batches[0].rows, weights_.embedding, vocabulary.begin, residual);
  pass.group.AllReduce(residual);

  for (int index = 0; index < std::ssize(weights_.layers); ++index) {
    const LayerWeights& layer = weights_.layers[index];
    backend_.AddAndNorm(residual, index > 0 ? delta : Tensor{}, Floats(layer.attention_gain),
                        spec_.epsilon, x);
    if (layer.kv_heads > 0) Attend(pass, index, x, attended);
    Project(pass.group, layer.attention_output, attended, delta);

    backend_.AddAndNorm(residual, delta, Floats(layer.mlp_gain), spec_.epsilon, x);
    backend_.MultiplyGated(x, layer.gate_and_up, hidden.Columns(layer.down.inputs[weights_.rank]));
    Project(pass.group, layer.down, hidden, delta);
  }

  if (pass.pick_count == 0) return;
  const Tensor picked = picked_.Rows({0, pass.pick_count});
  const Tensor logits = Logits(pass.pick_count);
  backend_.AddAndNorm(residual, delta, Floats(weights_.final_gain), spec_.epsilon, x);
  backend_.PickRows(x, pass.picks, picked);
  backend_.Multiply(picked, spec_.tied_embeddings ? weights_.embedding : weights_.unembedding,
                    logits.Columns(vocabulary));
  pass.group.AllGather(logits, weights_.vocabulary);
}

void Model::Attend(const Pass& pass, int index, Tensor x, Tensor attended) {
  const LayerWeights& layer = weights_.layers[index];
  const auto [pool, first_slice] = pass.layers[index];
  const AttentionLayer slices{first_slice, layer.kv_heads, Floats(layer.query_gain),
                              Floats(layer.key_gain), spec_.epsilon};
  const Tensor qkv = qkv_.Rows({0, x.rows}).Columns({0, layer.qkv.outputs});
  backend_.Multiply(x, layer.qkv, qkv);
  pass.pools[pool]->Write(pass.batches[pool], slices, qkv);
  pass.pools[pool]->Attend(pass.batches[pool], slices,
                           attended.Columns(layer.attention_output.inputs[weights_.rank]));
}

void Model::Project(Collective& group, const Projection& projection, Tensor input, Tensor output) {
  if (weights_.sums_over_ranks) {
    backend_.Multiply(input.Columns(projection.inputs[weights_.rank]), projection.matrix, output);
    group.AllReduce(output);
  } else {
    group.AllGather(input, projection.inputs);
    backend_.Multiply(input, projection.matrix, output.Columns(weights_.width[weights_.rank]));
    group.AllGather(output, weights_.width);
  }
}

}  // namespace longleaf
