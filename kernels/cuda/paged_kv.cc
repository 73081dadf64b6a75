#include "kernels/cuda/paged_kv.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "base/check.h"
#include "base/status.h"
#include "kernels/cuda/kv/attention.h"
#include "kernels/cuda/kv/flat_copies.h"
#include "kernels/cuda/kv/memory.h"
#include "kernels/cuda/kv/upkeep.h"

namespace longleaf {
namespace cuda_kv {
namespace {

// The stream for copies beside a pass, and the events that tie it to the device's.
struct Background {
  CudaStream stream;
  CudaEvent may_start;
  CudaEvent done;
};

Queue QueueOf(CudaDevice& device, bool hopper) {
  return {device.stream(), device.multiprocessors(), device.smem_limit(), hopper};
}

// Unless the configuration says otherwise, each slice has its own.
std::vector<int32_t> SummaryOfEachSlice(const KvConfig& config) {
  if (!config.summary_of_slice.empty()) return config.summary_of_slice;
  std::vector<int32_t> summaries(config.shape.slices);
  std::iota(summaries.begin(), summaries.end(), 0);
  return summaries;
}

class CudaKv final : public PagedKv {
 public:
  CudaKv(CudaDevice& device, const KvConfig& config, Memory memory, Background background)
      : device_(device),
        hopper_(device.hopper()),
        shape_(config.shape),
        max_rows_(config.max_rows),
        summary_of_slice_(SummaryOfEachSlice(config)),
        memory_(std::move(memory)),
        store_(memory_.store),
        background_(std::move(background)) {}

  ~CudaKv() override {
    for (cudaStream_t stream : {device_.stream(), background_.stream.get()}) {
      device_.Check(cudaStreamSynchronize(stream), "finishing the KV store's work");
    }
  }

  void Prepare(const Batch& batch) override {
    if (empty()) return;
    LONGLEAF_CHECK(batch.row_count > 0 && batch.row_count <= max_rows_);
    rows_ = batch.rows;
    device_.Check(ComputeTurns(queue(), store_, memory_.rotation, batch), "computing angles");
    device_.Check(MakePlan(queue(), store_, memory_.attention.plan, batch), "planning attention");
    if (Retrieves(batch)) {
      device_.Check(BeginCacheStep(queue(), memory_.retrieval.cache), "ageing retrieved blocks");
    }
  }

  void Write(const Batch& batch, const AttentionLayer& layer, PartialSums qkv) override {
    device_.Check(WriteRows(queue(), store_, memory_.rotation, batch, Locate(layer), qkv),
                  "writing keys and values");
    if (batch.filled_count == 0 || !store_.rule.summarizes()) return;
    device_.Check(SummarizePages(queue(), store_, batch, batch.filled_pages, batch.filled_count,
                                 {layer.first_slice, layer.first_slice + layer.heads}),
                  "summarising a layer's pages");
  }

  void Attend(const Batch& batch, const AttentionLayer& layer, Tensor out) override {
    const Scratch scratch = memory_.scratch;
    device_.Check(
        MakeFlatCopies(queue(), store_, memory_.rotation, memory_.attention.plan, batch, layer),
        "copying sinks and windows");
    device_.Check(AttendPlanned(queue(), store_, memory_.attention, scratch, batch, layer, out),
                  "attending");
    if (!Retrieves(batch)) return;
    const Retrieval& retrieval = memory_.retrieval;
    device_.Check(SelectBlocks(queue(), store_, retrieval.selection, scratch, batch, Locate(layer)),
                  "selecting blocks");
    device_.Check(AttendRetrieved(queue(), store_, retrieval, scratch, batch, layer, out),
                  "attending to retrieved blocks");
  }

  void Keep(const Batch& batch, std::span<const int32_t> rows) override {
    if (empty() || rows.empty()) return;
    LONGLEAF_CHECK(std::ssize(rows) <= max_rows_);
    device_.Upload(memory_.kept_rows, rows.data(), rows.size_bytes());
    const KeptRows kept = {memory_.kept_rows, static_cast<int>(rows.size())};
    device_.Check(MoveKeptRows(queue(), store_, batch, kept), "moving accepted keys");
    if (store_.KeepsQueries()) {
      device_.Check(AddImportance(queue(), store_, batch, kept), "adding importance");
    }
  }

  void Summarize(const Batch& batch, std::span<const FilledPage> pages) override {
    if (empty() || pages.empty() || !store_.rule.summarizes()) return;
    LONGLEAF_CHECK(std::ssize(pages) <= max_rows_);
    device_.Upload(memory_.filled_pages, pages.data(), pages.size_bytes());
    device_.Check(SummarizePages(queue(), store_, batch, memory_.filled_pages,
                                 static_cast<int>(pages.size()), {0, store_.slices}),
                  "summarising pages");
  }

  void Copy(std::span<const PageCopy> copies) override {
    if (empty()) return;
    AwaitBackground();
    std::map<int, int> arrived;
    for (const PageCopy& copy : copies) {
      CopyPage(copy, device_.stream());
      if (copy.to_device != 0) arrived[copy.device_place] = copy.first_position;
    }
    Rebuild(arrived);
  }

  void CopyInBackground(std::span<const PageCopy> copies) override {
    if (empty() || copies.empty()) return;
    constexpr std::string_view kWhat = "starting copies to the host";
    cudaStream_t stream = background_.stream.get();
    device_.Check(cudaEventRecord(background_.may_start.get(), device_.stream()), kWhat);
    device_.Check(cudaStreamWaitEvent(stream, background_.may_start.get()), kWhat);
    for (const PageCopy& copy : copies) {
      LONGLEAF_CHECK(copy.to_device == 0);
      CopyPage(copy, stream);
    }
    device_.Check(cudaEventRecord(background_.done.get(), stream), kWhat);
    copying_ = true;
  }

  void Export(PageRef page, std::span<std::byte> bytes) override {
    if (!Settle(bytes.size())) return;
    ForEachPiece(page, [&](const void* piece, bool on_device, int64_t offset, int64_t size) {
      if (on_device) {
        device_.Download(&bytes[offset], piece, size);
      } else {
        std::memcpy(&bytes[offset], piece, size);
      }
    });
    device_.Check(device_.Wait());
  }

  void Import(PageRef page, int first_position, std::span<const std::byte> bytes) override {
    if (!Settle(bytes.size())) return;
    ForEachPiece(page, [&](void* piece, bool on_device, int64_t offset, int64_t size) {
      if (on_device) {
        device_.Upload(piece, &bytes[offset], size);
      } else {
        std::memcpy(piece, &bytes[offset], size);
      }
    });
    if (page.on_device()) Rebuild({{page.home, first_position}});
  }

  std::vector<int32_t> SelectedBlocks(int row, int head) override {
    if (!store_.ChoosesBlocks()) return {};
    SegmentPlan plan;
    Row own;
    std::vector<int32_t> blocks(store_.rule.retrieve, -1);
    device_.Download(&own, rows_ + row, sizeof(own));
    if (!device_.Check(device_.Wait()) || own.segment < 0) return {};
    device_.Download(&plan, memory_.attention.plan.segments + own.segment, sizeof(plan));
    device_.Download(blocks.data(), memory_.retrieval.selection.List(row, head),
                     std::span(blocks).size_bytes());
    device_.Check(device_.Wait());
    blocks.resize(std::min(store_.rule.SealedBlocks(own.position), plan.rule.retrieve));
    return blocks;
  }

  FetchCounts fetches() const override {
    return memory_.retrieval.fetches != nullptr ? *memory_.retrieval.fetches : FetchCounts();
  }

 private:
  bool empty() const { return shape_.slices == 0; }
  bool Retrieves(const Batch& batch) const { return batch.retrieves && store_.ChoosesBlocks(); }
  Queue queue() { return QueueOf(device_, hopper_); }
  Layer Locate(const AttentionLayer& layer) const {
    return {layer, summary_of_slice_[layer.first_slice]};
  }

  void AwaitBackground() {
    if (!std::exchange(copying_, false)) return;
    device_.Check(cudaStreamWaitEvent(device_.stream(), background_.done.get()),
                  "waiting for copies to the host");
  }

  void CopyPage(const PageCopy& copy, cudaStream_t stream) {
    std::byte* on_device = store_.DeviceSlice(copy.device_place, 0);
    std::byte* on_host = store_.HostSlice(copy.host_place, 0);
    const size_t bytes = shape_.HostPageBytes();
    device_.Check(copy.to_device != 0
                      ? cudaMemcpyAsync(on_device, on_host, bytes, cudaMemcpyHostToDevice, stream)
                      : cudaMemcpyAsync(on_host, on_device, bytes, cudaMemcpyDeviceToHost, stream),
                  "copying a page between the tiers");
  }

  // `first_positions` is by device place.
  void Rebuild(const std::map<int, int>& first_positions) {
    if (!store_.rule.moves_far_keys() || first_positions.empty()) return;
    std::vector<ArrivedPage> pages;
    pages.reserve(first_positions.size());
    for (const auto& [place, position] : first_positions) pages.push_back({place, position});
    device_.Upload(memory_.arrived_pages, pages.data(), std::span(pages).size_bytes());
    device_.Check(RebuildNearKeys(queue(), store_, memory_.rotation, memory_.arrived_pages,
                                  static_cast<int>(pages.size())),
                  "rotating pages' keys");
  }

  // Lets the host touch its tier. Returns whether there is a page's worth of work to do.
  bool Settle(size_t page_bytes) {
    LONGLEAF_CHECK(static_cast<int64_t>(page_bytes) ==
                   shape_.slices * (shape_.SliceBytes() + shape_.SummaryBytes()));
    AwaitBackground();
    return !empty() && device_.Check(device_.Wait());
  }

  // Calls `use(memory, on_device, offset, bytes)` for each piece of an exported page.
  template <class Use>
  void ForEachPiece(PageRef page, Use use) const {
    for (int slice = 0; slice < shape_.slices; ++slice) {
      const int64_t offset = slice * (shape_.SliceBytes() + shape_.SummaryBytes());
      use(page.on_device() ? store_.DeviceSlice(page.home, slice)
                           : store_.HostSlice(page.host_place(), slice),
          page.on_device(), offset, shape_.SliceBytes());
      if (shape_.SummaryBytes() == 0) continue;
      use(store_.Summary(page.id, summary_of_slice_[slice]), true, offset + shape_.SliceBytes(),
          shape_.SummaryBytes());
    }
  }

  CudaDevice& device_;
  const bool hopper_;  // A store keeps the set of kernels that it was made for.
  const KvShape shape_;
  const int max_rows_;
  const std::vector<int32_t> summary_of_slice_;
  const Memory memory_;
  const Store& store_;
  const Background background_;
  const Row* rows_ = nullptr;  // Of the batches.
  bool copying_ = false;  // Whether the device's stream has yet to wait for `background_.done`.
};

absl::Status CheckShape(const KvConfig& config) {
  const KvShape& shape = config.shape;
  if (shape.type != DType::kBF16) {
    return InvalidArgument("the CUDA back end keeps keys and values in bf16; use that type");
  }
  if (shape.head_size != 64 && shape.head_size != 128) {
    return InvalidArgument("attention on CUDA needs heads of 64 or 128 channels, not ",
                           shape.head_size);
  }
  if (shape.rule.block <= 0 || shape.rule.block % 16 != 0) {
    return InvalidArgument("a block must hold a multiple of 16 tokens, not ", shape.rule.block);
  }
  if (shape.rule.retrieve < 0) {
    return InvalidArgument("a selector cannot retrieve ", shape.rule.retrieve, " blocks");
  }
  if (2 * std::ssize(config.rotary.frequencies) > shape.head_size) {
    return InvalidArgument("cannot rotate ", 2 * config.rotary.frequencies.size(),
                           " channels of a head that has ", shape.head_size);
  }
  if (!shape.rule.indexed()) return absl::OkStatus();
  const int index_size = shape.rule.index_size;
  if (index_size != 32 && index_size != 64 && index_size != 128) {
    return InvalidArgument("an index on CUDA needs 32, 64 or 128 channels, not ", index_size);
  }
  if (2 * std::ssize(config.rotary.frequencies) > index_size) {
    return InvalidArgument("cannot rotate ", 2 * config.rotary.frequencies.size(),
                           " channels of an index that has ", index_size);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<PagedKv>> Create(CudaDevice& device, const KvConfig& config) {
  RETURN_IF_ERROR(CheckShape(config));
  const Queue queue = QueueOf(device, device.hopper());
  const PlaneFormat format = {config.shape.head_size, config.shape.int8};
  RETURN_IF_ERROR(CudaStatus(SetUpWrite(queue), "loading the page write"));
  RETURN_IF_ERROR(CudaStatus(SetUpAttention(queue, format), "loading attention"));
  RETURN_IF_ERROR(CudaStatus(SetUpRetrieved(format), "loading retrieval"));
  Background background;
  ASSIGN_OR_RETURN(background.stream, device.CreateStream());
  ASSIGN_OR_RETURN(background.may_start, device.CreateEvent());
  ASSIGN_OR_RETURN(background.done, device.CreateEvent());
  Memory memory;
  if (config.shape.slices > 0) {
    ASSIGN_OR_RETURN(memory, AllocateMemory(device, config));
  }
  if (memory.rotation.sink_turns != nullptr) {
    RETURN_IF_ERROR(CudaStatus(ComputeSinkTurns(queue, memory.store, memory.rotation),
                               "computing the sinks' angles"));
  }
  return std::make_unique<CudaKv>(device, config, std::move(memory), std::move(background));
}

}  // namespace
}  // namespace cuda_kv

absl::StatusOr<std::unique_ptr<PagedKv>> CreateCudaKv(CudaDevice& device, const KvConfig& config) {
  return cuda_kv::Create(device, config);
}

}  // namespace longleaf
