#include "worker/rank/runner.h"

#include <bit>

#include "base/status.h"

namespace longleaf {

Runner::Runner(KvLayout layout, int rank, Model& model, Backend& backend, Collective& group)
    : layout_(std::move(layout)),
      leads_(rank == 0),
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
  std::unique_ptr<Runner> runner(new Runner(setup.LayoutOf(rank), rank, model, backend, group));
  for (int pool = 0; pool < std::ssize(memory.pools); ++pool) {
    const KvConfig config{.shape = runner->layout_.shapes[pool],
                          .capacity = memory.CapacityOf(pool),
                          .rotary = setup.spec.rotary,
                          .max_rows = backend.PadRows(setup.step_tokens),
                          .max_heads = CeilDiv(setup.spec.kv_heads, setup.ranks),
                          .max_context = setup.max_context,
                          .summary_of_slice = runner->layout_.summary_of_slice[pool]};
    ASSIGN_OR_RETURN(runner->pools_.emplace_back(), backend.CreateKv(config));
  }
  return runner;
}

absl::Status Runner::Run(const StepPlan& plan) {
  exported_.clear();
  for (int pool = 0; pool < std::ssize(pools_); ++pool) RETURN_IF_ERROR(Maintain(plan, pool));
  if (!plan.segments.empty()) RETURN_IF_ERROR(Forward(plan));
  return backend_.Finish(group_);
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
  for (const PageRef page : pages.imports) {
    if (pages.import_bytes.size() != page_bytes)
      return InvalidArgument("a page has the wrong size");
    kv.Import(page, plan.import_position, pages.import_bytes);
  }
  if (!pages.background_copies.empty()) kv.CopyInBackground(pages.background_copies);
  return absl::OkStatus();
}

absl::Status Runner::Forward(const StepPlan& plan) {
  const int rows = backend_.PadRows(plan.RowCount());
  const int picks = plan.picks.empty() ? 0 : backend_.PadRows(static_cast<int>(plan.picks.size()));
  Batch batch{.row_count = rows,
              .short_segments = std::ranges::all_of(plan.segments, [](const Segment& segment) {
                return segment.rows <= kMaxTreeNodes;
              })};
  ASSIGN_OR_RETURN(Row* const device_rows, Upload(rows_, plan.rows, rows, pass_generation_));
  ASSIGN_OR_RETURN(batch.segments, Upload(segments_, plan.segments, rows, pass_generation_));
  const int32_t* picked = nullptr;
  if (std::ssize(plan.picks) < plan.RowCount()) {
    ASSIGN_OR_RETURN(picked, Upload(picks_, plan.picks, picks, pass_generation_));
  }
  batch.rows = device_rows;
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const std::vector<PageRef>& table = plan.pools[pool].table;
    ASSIGN_OR_RETURN(batch.pages, Upload(tables_[pool], table, table.size(), pass_generation_));
    batches_[pool] = batch;
  }

  const auto pass = [&] {
    group_.Broadcast(device_rows, rows * sizeof(Row));
    // A CPU knows by now whether the rows came. On a GPU, rows that fail to come become padding.
    if (!group_.status().ok()) return;
    model_.Forward({group_, pools_, batches_, layout_.layers, picked, picks});
  };
  // Only decoding and verification repeat their shapes often enough to be worth capturing.
  if (batch.short_segments && picked == nullptr) {
    backend_.Replay(Mix(pass_generation_, rows), pass);
  } else {
    pass();
  }
  RETURN_IF_ERROR(group_.status());
  return leads_ && picks > 0 ? Sample(plan, picks) : absl::OkStatus();
}

absl::Status Runner::Sample(const StepPlan& plan, int rows) {
  SampleBatch batch{.distributions = distributions_};
  ASSIGN_OR_RETURN(batch.rows, Upload(samples_, plan.samples, rows, sample_generation_));
  ASSIGN_OR_RETURN(batch.edits, Upload(edits_, plan.edits, plan.edits.size(), sample_generation_));
  RETURN_IF_ERROR(Grow(results_, rows * sizeof(Sampled), sample_generation_));
  batch.results = reinterpret_cast<Sampled*>(results_.memory.get());

  Tensor logits = model_.Logits(rows);
  // A draft model may pad its vocabulary further than its target does.
  if (distributions_.columns > 0) logits.columns = std::min(logits.columns, distributions_.columns);
  backend_.Replay(Mix(sample_generation_, rows), [&] { backend_.Sample(logits, batch); });
  sampled_.resize(plan.samples.size());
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

template <class T>
absl::StatusOr<T*> Runner::Upload(Array& array, std::vector<T> items, size_t count,
                                  uint64_t& generation) {
  RETURN_IF_ERROR(Grow(array, count * sizeof(T), generation));
  items.resize(count);
  if (count > 0) backend_.Upload(array.memory.get(), items.data(), count * sizeof(T));
  return reinterpret_cast<T*>(array.memory.get());
}

}  // namespace longleaf
