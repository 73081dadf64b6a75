#include "kernels/cuda/kv/lanes.cuh"
#include "kernels/cuda/kv/prefetch.h"

namespace longleaf::cuda_kv {
namespace {

constexpr int kThreads = 256;

// Neighbouring rows choose alike. In the timed prototype, 20 picks for each block reached two
// thirds of the blocks.
constexpr int kPicksForABlock = 16;

// `end` is above the rows' positions.
LONGLEAF_SHARED bool WorthPrefetching(const AttentionRule& rule, int rows, int end) {
  return rows > kMaxTreeNodes &&
         int64_t{rows} * rule.retrieve >= int64_t{kPicksForABlock} * rule.SealedBlocks(end - 1);
}

// A block takes one segment.
__global__ void MarkKernel(AttentionRule pool, Batch batch, uint8_t* marks) {
  const Segment segment = batch.segments[blockIdx.x];
  const AttentionRule rule = pool.For(segment.read);
  const int end = segment.committed + segment.rows;
  if (!rule.retrieves() || !WorthPrefetching(rule, segment.rows, end)) return;
  const PageRef* blocks = batch.pages + segment.first_entry + rule.sinks / rule.block;
  for (int block = Thread(); block < rule.SealedBlocks(end - 1); block += kThreads) {
    if (!blocks[block].on_device()) marks[blocks[block].host_place()] = 1;
  }
}

}  // namespace

SlicePrefetcher::SlicePrefetcher(CudaDevice& device, const Memory& memory, SideStream stream)
    : device_(device),
      memory_(memory),
      stream_(std::move(stream)),
      layer_heads_(memory.store.slices + 1) {}

void SlicePrefetcher::Plan(Queue queue, const Batch& batch) {
  constexpr std::string_view kWhat = "listing the pages to prefetch";
  const AttentionRule& rule = memory_.store.rule;
  runs_.clear();
  staged_slice_ = -1;
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  device_.Check(cudaStreamIsCapturing(queue.stream, &capture), kWhat);
  if (capture != cudaStreamCaptureStatusNone) return;
  stream_.Join();
  const PinnedPool* pool = memory_.host_pool.get();
  if (pool == nullptr || !pool->used() || batch.short_segments ||
      !WorthPrefetching(rule, batch.row_count, batch.least_chain_end)) {
    return;
  }
  std::vector<uint8_t> marks(memory_.store.capacity.host_pages);
  device_.Check(cudaMemsetAsync(memory_.prefetched, 0, marks.size(), queue.stream), kWhat);
  device_.Check(Launch(MarkKernel, {Grid(batch.row_count), kThreads, 0, queue.stream}, rule, batch,
                       memory_.prefetched),
                kWhat);
  device_.Download(marks.data(), memory_.prefetched, marks.size());
  if (!device_.Check(device_.Wait())) return;
  for (int place = 0; place < std::ssize(marks); ++place) {
    if (marks[place] == 0) continue;
    if (runs_.empty() || runs_.back().end != place || pool->StartsPiece(place)) {
      runs_.push_back({place, place});
    }
    ++runs_.back().end;
  }
}

void SlicePrefetcher::BeginLayer(const AttentionLayer& layer) {
  layer_heads_[layer.first_slice] = layer.heads;
  if (staged_slice_ != layer.first_slice) Send(layer.first_slice);
}

const uint8_t* SlicePrefetcher::Await() {
  if (runs_.empty()) return nullptr;
  stream_.Join();
  return memory_.prefetched;
}

void SlicePrefetcher::EndLayer(const AttentionLayer& layer) {
  Send(layer.first_slice + layer.heads);
}

void SlicePrefetcher::Send(int first_slice) {
  const Store& store = memory_.store;
  const Staging& staging = memory_.retrieval.staging;
  const int heads = layer_heads_[first_slice];
  if (runs_.empty() || heads == 0) return;
  staged_slice_ = first_slice;
  const int64_t pitch = staging.heads * store.SliceBytes();
  stream_.Fork([&](cudaStream_t stream) {
    for (const Range run : runs_) {
      device_.Check(cudaMemcpy2DAsync(staging.slices + run.begin * pitch, pitch,
                                      store.HostSlice(run.begin, first_slice),
                                      store.slices * store.SliceBytes(), heads * store.SliceBytes(),
                                      run.size(), cudaMemcpyHostToDevice, stream),
                    "prefetching retrieved blocks");
      sent_ += int64_t{heads} * run.size();
    }
  });
}

}  // namespace longleaf::cuda_kv
