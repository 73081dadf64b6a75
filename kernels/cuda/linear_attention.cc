#include "kernels/cuda/linear_attention.h"

#include "base/check.h"
#include "base/status.h"
#include "kernels/cuda/delta_rule.h"
#include "kernels/cuda/kv/pinned_pool.h"

namespace longleaf {
namespace {

class CudaLinearAttention final : public LinearAttention {
 public:
  CudaLinearAttention(CudaDevice& device, const StateShape& shape)
      : device_(device), memory_{shape} {}
  // Queued copies may still use the host tier.
  ~CudaLinearAttention() override {
    device_.Check(cudaStreamSynchronize(device_.stream()), "finishing the states' work");
  }

  absl::Status Allocate(const StateConfig& config) {
    const int64_t bytes = memory_.StateBytes();
    ASSIGN_OR_RETURN(states_, device_.Allocate(config.device_places * bytes, "running states"));
    ASSIGN_OR_RETURN(nodes_, device_.Allocate(memory_.HeldBytes(), "the trees' nodes"));
    ASSIGN_OR_RETURN(paths_, device_.Allocate(kMaxHeldNodes * sizeof(KeptPath), "accepted paths"));
    if (config.host_places > 0 && bytes > 0) {
      ASSIGN_OR_RETURN(host_, cuda_kv::PinnedPool::Create(device_, config.host_places, bytes));
    }
    memory_.states = reinterpret_cast<float*>(states_.get());
    memory_.nodes = reinterpret_cast<float*>(nodes_.get());
    return absl::OkStatus();
  }

  void Attend(const StateBatch& batch, const DeltaLayer& layer, const DeltaInputs& inputs,
              Tensor out) override {
    QueueDeltaRule(device_, memory_, batch, layer, inputs, out);
  }

  void Keep(std::span<const KeptPath> paths) override {
    LONGLEAF_CHECK(paths.size() <= kMaxHeldNodes);
    if (paths.empty() || memory_.slices == 0) return;
    device_.Upload(paths_.get(), paths.data(), paths.size_bytes());
    QueueKeptPaths(device_, memory_, reinterpret_cast<const KeptPath*>(paths_.get()),
                   static_cast<int>(paths.size()));
  }

  void Copy(std::span<const StateCopy> copies) override {
    const size_t bytes = memory_.StateBytes();
    for (const auto [from, to] : copies) {
      if (!IsUsable(to)) return;
      device_.Check(
          from == StateCopy::kEmpty
              ? cudaMemsetAsync(At(to), 0, bytes, device_.stream())
              : cudaMemcpyAsync(At(to), At(from), bytes, cudaMemcpyDefault, device_.stream()),
          "copying a state");
    }
  }

  void Export(int32_t home, std::span<std::byte> bytes) override {
    if (!IsUsable(home)) return;
    if (home >= 0) device_.Download(bytes.data(), At(home), bytes.size());
    if (device_.Check(device_.Wait()) && home < 0)
      std::copy_n(At(home), bytes.size(), bytes.begin());
  }

  void Import(int32_t home, std::span<const std::byte> bytes) override {
    if (!IsUsable(home)) return;
    if (home >= 0) return device_.Upload(At(home), bytes.data(), bytes.size());
    if (device_.Check(device_.Wait())) std::ranges::copy(bytes, At(home));
  }

 private:
  // A place on the host may have yet to be pinned.
  bool IsUsable(int32_t home) {
    return memory_.slices > 0 && (home >= 0 || device_.Check(host_->Await(~home)));
  }
  std::byte* At(int32_t home) const {
    return home >= 0 ? states_.get() + home * memory_.StateBytes()
                     : host_->data() + ~home * memory_.StateBytes();
  }

  CudaDevice& device_;
  StateMemory memory_;
  Buffer states_;
  Buffer nodes_;
  Buffer paths_;
  std::unique_ptr<cuda_kv::PinnedPool> host_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LinearAttention>> CreateCudaLinearAttention(
    CudaDevice& device, const StateConfig& config) {
  auto attention = std::make_unique<CudaLinearAttention>(device, config.shape);
  RETURN_IF_ERROR(attention->Allocate(config));
  return attention;
}

}  // namespace longleaf
