#include "worker/rank/runner.h"

#include <array>
#include <bit>

#include "base/status.h"

namespace longleaf {
namespace {

// Several arrays that travel in one upload.
class Packet {
 public:
  // Appends `items`, followed by default ones up to `count`, and returns their offset.
  template <class T>
  size_t Add(const std::vector<T>& items, size_t count) {
    const size_t offset = RoundUp<size_t>(bytes_.size(), 16);
    bytes_.resize(offset + count * sizeof(T));
    T* const first = reinterpret_cast<T*>(bytes_.data() + offset);
    std::uninitialized_fill(std::uninitialized_copy(items.begin(), items.end(), first),
                            first + count, T{});
    return offset;
  }
  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace

Runner::Runner(KvLayout layout, Model& model, Backend& backend, Collective& group)
    : layout_(std::move(layout)),
      model_(model),
      backend_(backend),
      group_(group),
      batches_(layout_.shapes.size()),
      tables_(layout_.shapes.size()),
      // Two models may share a back end, and must not share keys.
      pass_generation_(Mix(reinterpret_cast<uintptr_t>(&model), 0)),
      sample_generation_(Mix(reinterpret_cast<uintptr_t>(&model), 1)) {}

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(const Setup& setup, const MemoryPlan& memory,
                                                       int rank, Model& model, Backend& backend,
                                                       Collective& group) {
  std::unique_ptr<Runner> runner(new Runner(setup.LayoutOf(rank), model, backend, group));
  for (int pool = 0; pool < std::ssize(memory.pools); ++pool) {
    const KvConfig config{.shape = runner->layout_.shapes[pool],
                          .capacity = memory.CapacityOf(pool),
                          .rotary = setup.AttentionOf(pool).rotary,
                          .max_rows = backend.PadRows(setup.MostRows()),
                          .max_heads = setup.MostHeads(pool),
                          .max_context = setup.max_context,
                          .summary_of_slice = runner->layout_.summary_of_slice[pool]};
    ASSIGN_OR_RETURN(runner->pools_.emplace_back(), backend.CreateKv(config));
  }
  return runner;
}

// A step that was never collected may still have a download aimed at `sampled_`.
Runner::~Runner() { backend_.Finish(group_).IgnoreError(); }

absl::Status Runner::Launch(const StepPlan& plan) {
  exported_.clear();
  for (int pool = 0; pool < std::ssize(plan.pools); ++pool) RETURN_IF_ERROR(Maintain(plan, pool));
  return plan.segments.empty() ? absl::OkStatus() : Forward(plan);
}

absl::Status Runner::Run(const StepPlan& plan, const SamplePlan& samples) {
  RETURN_IF_ERROR(Launch(plan));
  RETURN_IF_ERROR(Sample(samples));
  return Collect(Mark());
}

FetchCounts Runner::fetches() const {
  FetchCounts total;
  for (const auto& pool : pools_) {
    total.hits += pool->fetches().hits;
    total.misses += pool->fetches().misses;
  }
  return total;
}

absl::Status Runner::Maintain(const StepPlan& plan, int pool) {
  PagedKv& kv = *pools_[pool];
  const PoolPlan& pages = plan.pools[pool];
  const KvShape& shape = layout_.shapes[pool];
  if (!plan.kept_rows.empty()) kv.Keep(batches_[pool], plan.kept_rows);
  if (!plan.filled_pages.empty() && shape.rule.summarizes()) {
    kv.Summarize(batches_[pool], plan.filled_pages);
  }
  kv.Copy(pages.copies);

  const size_t page_bytes = shape.slices * (shape.SliceBytes() + shape.SummaryBytes());
  for (const PageRef page : pages.exports) {
    exported_.resize(exported_.size() + page_bytes);
    kv.Export(page, std::as_writable_bytes(std::span(exported_)).last(page_bytes));
  }
  if (pages.import_bytes.size() != pages.imports.size() * page_bytes) {
    return InvalidArgument("a page has the wrong size");
  }
  for (size_t i = 0; i < pages.imports.size(); ++i) {
    kv.Import(pages.imports[i].page, pages.imports[i].first_position,
              std::span(pages.import_bytes).subspan(i * page_bytes, page_bytes));
  }
  if (!pages.background_copies.empty()) kv.CopyInBackground(pages.background_copies);
  return absl::OkStatus();
}

absl::Status Runner::Forward(const StepPlan& plan) {
  const int rows = backend_.PadRows(plan.RowCount());
  const int picks = plan.picks.empty() ? 0 : backend_.PadRows(static_cast<int>(plan.picks.size()));
  const bool picks_all = std::ssize(plan.picks) == plan.RowCount();

  // What a captured pass reads comes first, at offsets that depend on `rows` alone.
  Packet inputs;
  const size_t rows_at = inputs.Add(plan.rows, rows);
  const size_t segments_at = inputs.Add(plan.segments, rows);
  const size_t picks_at = picks_all ? 0 : inputs.Add(plan.picks, picks);
  const size_t filled_at = inputs.Add(plan.filled_in_pass, plan.filled_in_pass.size());
  std::array<size_t, kMaxPools> edits_at{};
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const std::vector<PageTableEdit>& edits = plan.pools[pool].table_edits;
    edits_at[pool] = inputs.Add(edits, edits.size());
    RETURN_IF_ERROR(Grow(tables_[pool], plan.table_entries * sizeof(PageRef), pass_generation_));
  }
  RETURN_IF_ERROR(Upload(pass_inputs_, inputs.bytes(), pass_generation_));

  Row* const device_rows = pass_inputs_.At<Row>(rows_at);
  const int32_t* const picked = picks_all ? nullptr : pass_inputs_.At<int32_t>(picks_at);
  uint64_t key = pass_generation_;
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    backend_.EditPageTable(tables_[pool].At<PageRef>(),
                           pass_inputs_.At<PageTableEdit>(edits_at[pool]),
                           static_cast<int>(plan.pools[pool].table_edits.size()));
    Batch& batch = batches_[pool];
    batch = {.rows = device_rows,
             .segments = pass_inputs_.At<Segment>(segments_at),
             .pages = tables_[pool].At<PageRef>(),
             .row_count = rows};
    batch.Survey(layout_.shapes[pool].rule, plan.segments);
    if (layout_.shapes[pool].rule.summarizes()) {
      batch.filled_pages = pass_inputs_.At<FilledPage>(filled_at);
      batch.filled_count = static_cast<int>(plan.filled_in_pass.size());
    }
    key = Mix(key, batch.Key());
  }
  if (std::ranges::any_of(plan.rows, [](const Row& row) { return row.token < 0; })) {
    backend_.FillDrawnTokens(device_rows, plan.RowCount(), results_.At<Sampled>());
  }

  const auto pass = [&] {
    group_.Broadcast(device_rows, rows * sizeof(Row));
    // A CPU knows by now whether the rows came. On a GPU, rows that fail to come become padding.
    if (!group_.status().ok()) return;
    model_.Forward({group_, pools_, batches_, layout_.layers, picked, picks});
  };
  // Only decoding and verification repeat their shapes often enough to be worth capturing.
  if (batches_[0].short_segments && picks_all) {
    backend_.Replay(key, pass);
  } else {
    pass();
  }
  return group_.status();
}

absl::Status Runner::Sample(const SamplePlan& plan) {
  if (plan.rows.empty()) return absl::OkStatus();
  const int rows = backend_.PadRows(static_cast<int>(plan.rows.size()));
  Packet inputs;
  const size_t rows_at = inputs.Add(plan.rows, rows);
  const size_t edits_at = inputs.Add(plan.edits, plan.edits.size());
  RETURN_IF_ERROR(Grow(results_, rows * sizeof(Sampled), sample_generation_));
  RETURN_IF_ERROR(Upload(sample_inputs_, inputs.bytes(), sample_generation_));
  if (!plan.masks.empty()) {
    RETURN_IF_ERROR(Upload(masks_, std::as_bytes(std::span(plan.masks)), sample_generation_));
  }
  const SampleBatch batch{sample_inputs_.At<SampleRow>(rows_at),
                          sample_inputs_.At<LogitEdit>(edits_at), results_.At<Sampled>(),
                          distributions_, masks_.At<MaskWord>()};

  Tensor logits = model_.Logits(rows);
  // A draft model may pad its vocabulary further than its target does.
  if (distributions_.columns > 0) logits.columns = std::min(logits.columns, distributions_.columns);
  backend_.Replay(Mix(sample_generation_, rows), [&] { backend_.Sample(logits, batch); });
  sampled_.resize(plan.rows.size());
  backend_.Download(sampled_.data(), batch.results, sampled_.size() * sizeof(Sampled));
  return absl::OkStatus();
}

absl::Status Runner::Grow(Array& array, size_t bytes, uint64_t& generation) {
  if (array.memory != nullptr && bytes <= array.capacity) return absl::OkStatus();
  // Queued work may still read the old memory.
  RETURN_IF_ERROR(backend_.Finish(group_));
  array.capacity = std::bit_ceil(std::max<size_t>(bytes, 256 << 10));
  ASSIGN_OR_RETURN(array.memory, backend_.Allocate(static_cast<int64_t>(array.capacity)));
  generation = Scramble(generation);
  return absl::OkStatus();
}

absl::Status Runner::Upload(Array& array, std::span<const std::byte> bytes, uint64_t& generation) {
  RETURN_IF_ERROR(Grow(array, bytes.size(), generation));
  backend_.Upload(array.memory.get(), bytes.data(), bytes.size());
  return absl::OkStatus();
}

}  // namespace longleaf
