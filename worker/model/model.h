// The one forward pass.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "worker/model/spec.h"
#include "worker/model/weights.h"

namespace longleaf {

// Where a layer's keys and values are kept.
struct LayerKv {
  int pool = 0;
  int first_slice = 0;
};

struct Pass {
  Collective& group;
  std::span<const std::unique_ptr<PagedKv>> pools;
  std::span<const Batch> batches;  // By pool; they differ only in their page tables.
  std::span<const LayerKv> layers;
  // The rows whose logits are wanted, in device memory; null if all are.
  const int32_t* picks = nullptr;
  int pick_count = 0;
};

// Owns the weights and the activations, which are allocated once.
class Model {
 public:
  // `logit_rows` bounds the picks of a pass.
  static absl::StatusOr<std::unique_ptr<Model>> Create(ModelSpec spec, Weights weights,
                                                       Backend& backend, DType type, int rows,
                                                       int logit_rows);
  // About what Create allocates for each of `rows`.
  static int64_t RowBytes(const ModelSpec& spec, DType type);

  // Queues the pass, after which rank 0 has the picked rows' logits.
  void Forward(const Pass& pass);
  Tensor Logits(int rows) const { return logits_.Rows({0, rows}); }
  // A sign of life during a long pass. Any thread may call.
  uint64_t layers_launched() const { return layers_launched_; }

 private:
  Model(ModelSpec spec, Weights weights, Backend& backend)
      : spec_(std::move(spec)), weights_(std::move(weights)), backend_(backend) {}

  // The residual stream of a pass's rows, and the last block's output, which the next norm adds.
  struct Stream {
    Tensor residual;
    Branch pending;
  };

  absl::StatusOr<Tensor> Allocate(DType type, int rows, int columns);
  absl::Status AllocateForExperts(DType type, int rows);

  Stream Embed(const Pass& pass);
  // After the last layer, the stream has only the picked rows.
  void Layer(const Pass& pass, int index, Stream& stream);
  void Unembed(const Pass& pass, Stream& stream);

  // The result lasts until the next call.
  Tensor Norm(Stream& stream, const Buffer& gain);
  // The pass's picked rows of `from`, copied to `room` unless they are all of them.
  Tensor Pick(const Pass& pass, Tensor from, Tensor room);
  // Fills this rank's columns of the result.
  Tensor Attend(const Pass& pass, int index, Tensor x);
  // Each returns its block's output, which lasts until the next matmul.
  PartialSums FeedForward(const Pass& pass, int index, Stream& stream);
  PartialSums Mlp(const Pass& pass, const MlpWeights& mlp, Stream& stream);
  PartialSums Experts(const Pass& pass, const LayerWeights& layer, Stream& stream);
  PartialSums Project(Collective& group, const Projection& projection, Tensor input);

  ModelSpec spec_;
  Weights weights_;
  Backend& backend_;
  std::atomic<uint64_t> layers_launched_ = 0;
  std::vector<Buffer> memory_;
  Tensor residual_;
  Tensor delta_;
  Tensor normed_;
  Tensor qkv_;
  Tensor attended_;
  Tensor hidden_;
  Tensor picked_residual_;
  Tensor picked_attended_;
  Tensor logits_;

  Tensor router_logits_;
  Routes routes_;
  Tensor expert_hidden_;  // A row for each choice, here and below.
  Tensor expert_outputs_;
  Tensor both_;  // The sum of an MLP's output and the experts' beside it.
};

}  // namespace longleaf
