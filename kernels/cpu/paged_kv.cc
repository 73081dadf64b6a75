#include "kernels/cpu/paged_kv.h"

#include <cmath>
#include <cstring>

#include "base/status.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/selection.h"
#include "kernels/cpu/summaries.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

class CpuKv final : public PagedKv {
 public:
  CpuKv(KvState state, Buffer importance, Buffer cache_lines)
      : kv_(std::move(state)),
        attention_(kv_),
        selector_(kv_),
        summarizer_(kv_, std::move(importance)),
        cache_lines_(std::move(cache_lines)),
        wanted_(kv_.config.max_heads) {
    const KvConfig& config = kv_.config;
    for (int slice = 0; slice < config.shape.slices; ++slice) {
      const int64_t offset = config.shape.SliceBytes() * config.capacity.cache_lines * slice;
      caches_.emplace_back(kv_.pools, config, slice, cache_lines_.get() + offset);
    }
  }

  void Prepare(const Batch& batch) override {
    positions_.resize(batch.row_count);
    angles_.resize(static_cast<size_t>(batch.row_count) * turns() * rotated());
    kv_.device.ForRows(batch.row_count, [&](int row) {
      positions_[row] = batch.rows[row].position;
      for (int turning = 0; turning < turns(); ++turning) {
        FindAngles(turning, positions_[row], Angles(row, turning));
      }
    });
    attention_.Plan(batch);
    if (kv_.rule().retrieve > 0) selector_.Plan(batch);
  }

  void Write(const Batch& batch, const AttentionLayer& layer, Tensor qkv) override {
    // Neighbouring keys share cache lines, so threads take whole strips of one head.
    const int strips = CeilDiv(batch.row_count, kStripKeys);
    const int shares = batch.row_count < 4 ? 1 : layer.heads;
    kv_.device.pool.ParallelFor(strips * shares, [&](int task, int /*thread*/) {
      const int first = task % strips * kStripKeys;
      for (int head = task / strips; head < layer.heads; head += shares) {
        for (int row = first; row < std::min(first + kStripKeys, batch.row_count); ++row) {
          if (batch.rows[row].segment >= 0) WriteHead(batch, layer, qkv, row, head);
        }
      }
    });
  }

  void Attend(const Batch& batch, const AttentionLayer& layer, Tensor out) override {
    if (kv_.rule().retrieve > 0) {
      selector_.Select(batch, layer);
      Fetch(batch, layer);
    }
    attention_.Attend(batch, layer, std::span(caches_).subspan(layer.first_slice, layer.heads),
                      out);
  }

  void Keep(const Batch& batch, std::span<const int32_t> rows) override {
    if (rows.empty()) return;
    ForSlices([&](int slice) {
      for (const int32_t row : rows) MoveToPosition(batch, batch.rows[row], slice);
      if (kv_.tracks_importance()) summarizer_.AddImportance(batch, rows, slice);
    });
  }

  void Summarize(const Batch& batch, std::span<const FilledPage> pages) override {
    if (pages.empty() || !kv_.rule().retrieves()) return;
    ForSlices([&](int slice) {
      for (const FilledPage& page : pages) summarizer_.Summarize(batch, page, slice);
    });
  }

  void Copy(std::span<const PageCopy> copies) override {
    const int64_t bytes = kv_.config.shape.SliceBytes();
    for (const PageCopy& copy : copies) {
      std::byte* device = kv_.pools.DevicePage(copy.device_place);
      std::byte* host = kv_.pools.HostPage(copy.host_place);
      ForSlices([&](int slice) {
        std::memcpy((copy.to_device ? device : host) + slice * bytes,
                    (copy.to_device ? host : device) + slice * bytes, bytes);
      });
      if (copy.to_device) RebuildWindowKeys(copy.device_place, copy.first_position);
    }
  }

  // Every core has work in the pass, so there is nothing to overlap with.
  void CopyInBackground(std::span<const PageCopy> copies) override { Copy(copies); }

  void Export(PageRef page, std::span<std::byte> bytes) override {
    const KvShape& shape = kv_.config.shape;
    std::vector<Word> summary(kv_.pools.Summaries(0).words);
    auto to = bytes.begin();
    for (int slice = 0; slice < shape.slices; ++slice) {
      to = std::copy_n(kv_.pools.Page(page) + slice * shape.SliceBytes(), shape.SliceBytes(), to);
      kv_.pools.Summaries(slice).Read(page.id, summary.data());
      to = std::ranges::copy(std::as_bytes(std::span(summary)), to).out;
    }
  }

  void Import(PageRef page, int first_position, std::span<const std::byte> bytes) override {
    const KvShape& shape = kv_.config.shape;
    ForSlices([&](int slice) {
      const std::byte* from = bytes.data() + slice * (shape.SliceBytes() + shape.SummaryBytes());
      std::memcpy(kv_.pools.Page(page) + slice * shape.SliceBytes(), from, shape.SliceBytes());
      std::vector<Word> summary(kv_.pools.Summaries(slice).words);
      std::copy_n(from + shape.SliceBytes(), shape.SummaryBytes(),
                  reinterpret_cast<std::byte*>(summary.data()));
      kv_.pools.Summaries(slice).Write(page.id, summary.data());
    });
    if (page.on_device()) RebuildWindowKeys(page.home, first_position);
  }

  std::vector<int32_t> SelectedBlocks(int row, int head) override {
    const int32_t* blocks = kv_.selections.At(head, row);
    return {blocks, blocks + kv_.SelectionSize(positions_[row])};
  }

  FetchCounts fetches() const override { return {hits_, misses_}; }

 private:
  int rotated() const { return 2 * static_cast<int>(kv_.config.rotary.frequencies.size()); }

  int turns() const { return Turn::Count(kv_.rule()); }
  float* Angles(int row, int turning) {
    return angles_.data() + (row * turns() + turning) * rotated();
  }

  void FindAngles(int turning, int position, float* angles) const {
    const std::vector<double>& frequencies = kv_.config.rotary.frequencies;
    const Turn turn = Turn::Of(kv_.rule(), turning, position, kv_.config.rotary.gain);
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const double angle = turn.position * frequencies[i];
      angles[i] = static_cast<float>(turn.gain * std::cos(angle));
      angles[frequencies.size() + i] = static_cast<float>(turn.gain * std::sin(angle));
    }
  }

  void Rotate(const float* x, const float* angles, Word* out) const {
    kv_.device.kernels.rotate(x, angles, rotated() / 2, kv_.head_size(), out);
  }

  void ForSlices(absl::FunctionRef<void(int slice)> body) {
    kv_.device.pool.ParallelFor(kv_.config.shape.slices,
                                [&](int slice, int /*thread*/) { body(slice); });
  }

  void WriteHead(const Batch& batch, const AttentionLayer& layer, Tensor qkv, int row, int head) {
    const int size = kv_.head_size();
    const int group = kv_.group_heads();
    float normed[kMaxHeadWords];
    const auto vector = [&](int index, const float* gain) -> const float* {
      const float* x = qkv.Row<float>(row) + index * size;
      if (gain == nullptr) return x;
      std::copy_n(x, size, normed);
      kv_.device.kernels.norm(normed, gain, layer.epsilon, size);
      return normed;
    };

    for (int h = 0; h < group; ++h) {
      const float* query = vector(head * group + h, layer.query_gain);
      const int offset = h * kv_.head_words();
      Rotate(query, Angles(row, kNearTurn), kv_.queries.At(kv_.Kept(layer, head), row) + offset);
      if (kv_.rule().moves_far_keys()) {
        Rotate(query, Angles(row, kFarQueryTurn), kv_.far_queries.At(head, row) + offset);
      }
    }

    const Segment& segment = batch.segments[batch.rows[row].segment];
    const int slot = batch.rows[row].slot;
    if (slot < segment.stored) return;
    const Slice planes = kv_.SliceOf(batch, segment, slot, layer.first_slice + head);
    const int offset = slot % kv_.rule().block;
    const float* key = vector(layer.heads * group + head, layer.key_gain);
    Word words[kMaxHeadWords];
    const bool moves = kv_.rule().moves_far_keys();
    Rotate(key, Angles(row, moves ? kFarKeyTurn : kNearTurn), words);
    planes.keys.Write(offset, words);
    if (moves) WriteWindowKey(planes, offset, Angles(row, kWindowKeyTurn));
    kv_.device.kernels.narrow(vector(layer.heads * (group + 1) + head, nullptr), 1, size, words);
    planes.values.Write(offset, words);
  }

  void WriteWindowKey(const Slice& planes, int offset, const float* angles) const {
    Word words[kMaxHeadWords];
    float key[kMaxHeadWords];
    planes.keys.Read(offset, words);
    Convert(words, kv_.device.type, key, DType::kF32, kv_.head_size());
    Rotate(key, angles, words);
    planes.window_keys.Write(offset, words);
  }

  void RebuildWindowKeys(int place, int first_position) {
    if (!kv_.rule().moves_far_keys()) return;
    kv_.device.ForRows(kv_.rule().block, [&](int offset) {
      float angles[kMaxHeadWords];
      FindAngles(kWindowKeyTurn, first_position + offset, angles);
      for (int slice = 0; slice < kv_.config.shape.slices; ++slice) {
        WriteWindowKey(kv_.pools.OnDevice(place, slice), offset, angles);
      }
    });
  }

  void MoveToPosition(const Batch& batch, const Row& row, int slice) const {
    if (row.slot == row.position) return;
    const Slice from = kv_.SliceOf(batch, batch.segments[row.segment], row.slot, slice);
    const Slice to = kv_.SliceOf(batch, batch.segments[row.segment], row.position, slice);
    const auto move = [&](const auto& from_plane, const auto& to_plane) {
      Word words[kMaxHeadWords];
      from_plane.Read(row.slot % kv_.rule().block, words);
      to_plane.Write(row.position % kv_.rule().block, words);
    };
    move(from.keys, to.keys);
    move(from.values, to.values);
    if (kv_.rule().moves_far_keys()) move(from.window_keys, to.window_keys);
  }

  void Fetch(const Batch& batch, const AttentionLayer& layer) {
    const int sinks = kv_.rule().sinks / kv_.rule().block;
    kv_.device.pool.ParallelFor(layer.heads, [&](int head, int /*thread*/) {
      std::vector<PageRef>& wanted = wanted_[head];
      wanted.clear();
      for (const Segment& segment : SegmentsOf(batch)) {
        const PageRef* blocks = batch.pages + segment.first_entry + sinks;
        for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
          for (const int32_t block :
               std::span(kv_.selections.At(head, row), kv_.SelectionSize(positions_[row]))) {
            if (!blocks[block].on_device()) wanted.push_back(blocks[block]);
          }
        }
      }
      const FetchCounts counts = caches_[layer.first_slice + head].Fetch(wanted);
      hits_ += counts.hits;
      misses_ += counts.misses;
    });
  }

  KvState kv_;
  Attention attention_;
  BlockSelector selector_;
  Summarizer summarizer_;
  Buffer cache_lines_;
  std::vector<SliceCache> caches_;            // By slice.
  std::vector<std::vector<PageRef>> wanted_;  // By head.
  std::atomic<int64_t> hits_ = 0;
  std::atomic<int64_t> misses_ = 0;
  std::vector<int32_t> positions_;  // By row.
  std::vector<float> angles_;       // By row and turning.
};

template <class T>
absl::Status Reserve(PerRow<T>& array, int heads, int rows, int width) {
  ASSIGN_OR_RETURN(array.memory, MapMemory(sizeof(T) * heads * rows * width));
  array.rows = rows;
  array.width = width;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<PagedKv>> CreateCpuKv(CpuDevice& device, const KvConfig& config) {
  const auto& [shape, capacity, rotary, rows, heads, max_context] = config;
  ASSIGN_OR_RETURN(KvPools pools, KvPools::Create(shape, capacity));
  KvState kv{device, config, std::move(pools)};
  const int kept = kv.tracks_importance() ? shape.slices : heads;
  const int query_words = shape.group_heads * kv.head_words();
  RETURN_IF_ERROR(Reserve(kv.queries, kept, rows, query_words));
  RETURN_IF_ERROR(Reserve(kv.log_sums, kept, rows, shape.group_heads));
  RETURN_IF_ERROR(Reserve(kv.far_queries, heads, rows, query_words));
  RETURN_IF_ERROR(Reserve(kv.selections, heads, rows, shape.rule.retrieve));
  ASSIGN_OR_RETURN(Buffer importance, MapMemory(capacity.states * shape.StateBytes()));
  ASSIGN_OR_RETURN(Buffer cache_lines, MapMemory(capacity.cache_lines * shape.HostPageBytes()));
  return std::make_unique<CpuKv>(std::move(kv), std::move(importance), std::move(cache_lines));
}

}  // namespace longleaf
