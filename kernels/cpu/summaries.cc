#include "kernels/cpu/summaries.h"

#include <cmath>
#include <vector>

#include "kernels/numbers.h"

namespace longleaf {

std::span<float> Summarizer::Importance(const Segment& segment, int slice, int head) const {
  const KvShape& shape = kv_.config.shape;
  const int64_t ring = (int64_t{segment.state} * shape.slices + slice) * shape.group_heads + head;
  return std::span(reinterpret_cast<float*>(importance_.get()) + ring * shape.ImportanceSpan(),
                   shape.ImportanceSpan());
}

void Summarizer::AddImportance(const Batch& batch, std::span<const int32_t> rows, int slice) const {
  const AttentionRule& rule = kv_.rule();
  const VectorKernels& kernels = kv_.device.kernels;
  const int stride = rule.window + 4 * kStripKeys;
  std::vector<float> scores(static_cast<size_t>(kv_.group_heads()) * stride);
  std::vector<const Word*> queries(kv_.group_heads());
  std::vector<const Word*> strips;
  for (const int32_t row : rows) {
    const Segment& segment = batch.segments[batch.rows[row].segment];
    const int position = batch.rows[row].position;
    const int edge = rule.WindowEdge(position);
    strips.clear();
    for (int key = edge / kStripKeys * kStripKeys; key <= position; key += kStripKeys) {
      strips.push_back(
          kv_.SliceOf(batch, segment, key, slice).window_keys.Strip(key % rule.block / kStripKeys));
    }
    for (int h = 0; h < kv_.group_heads(); ++h) {
      queries[h] = kv_.queries.At(slice, row) + h * kv_.head_words();
    }
    kernels.score(queries.data(), kv_.group_heads(), strips.data(), static_cast<int>(strips.size()),
                  kv_.head_words(), kLog2E / std::sqrt(static_cast<float>(kv_.head_size())),
                  scores.data(), stride);

    const int count = position + 1 - edge;
    for (int h = 0; h < kv_.group_heads(); ++h) {
      float* shares = &scores[h * stride + edge % kStripKeys];
      kernels.exponentiate(shares, kv_.log_sums.At(slice, row)[h], 1, count, shares);
      const std::span<float> ring = Importance(segment, slice, h);
      const int size = static_cast<int>(ring.size());
      const int before_wrap = std::min(count, size - edge % size);
      ring[position % size] = 0;
      kernels.add_scaled(shares, 1, before_wrap, &ring[edge % size]);
      kernels.add_scaled(shares + before_wrap, 1, count - before_wrap, ring.data());
    }
  }
}

void Summarizer::Summarize(const Batch& batch, FilledPage page, int slice) const {
  const AttentionRule& rule = kv_.rule();
  const Segment& segment = batch.segments[page.segment];
  const int start = (page.index - rule.SummaryLag()) * rule.block;
  if (start < 0) return;
  const KeyPlane keys = kv_.SliceOf(batch, segment, start, slice).keys;
  const int size = kv_.head_size();
  float key[kMaxHeadWords];
  const auto read = [&](int offset) {
    Word words[kMaxHeadWords];
    keys.Read(offset, words);
    Convert(words, kv_.device.type, key, DType::kF32, size);
  };

  std::vector<float> summary(kv_.config.shape.SummaryWidth());
  if (rule.selector == Selector::kBounds) {
    for (int offset = 0; offset < rule.block; ++offset) {
      read(offset);
      for (int i = 0; i < size; ++i) {
        summary[i] = offset == 0 ? key[i] : std::min(summary[i], key[i]);
        summary[size + i] = offset == 0 ? key[i] : std::max(summary[size + i], key[i]);
      }
    }
  } else {
    std::vector<int32_t> best(rule.representatives);
    for (int h = 0; h < kv_.group_heads(); ++h) {
      const std::span<float> ring = Importance(segment, slice, h);
      kv_.device.FindBest(ring.subspan(start % ring.size(), rule.block), best);
      std::ranges::sort(best);
      for (const int32_t offset : best) {
        read(offset);
        kv_.device.kernels.add_scaled(key, 1, size, &summary[h * size]);
      }
    }
  }
  const KeyPlane summaries = kv_.pools.Summaries(slice);
  std::vector<Word> narrowed(summaries.words);
  kv_.device.kernels.narrow(summary.data(), 1, static_cast<int>(summary.size()), narrowed.data());
  summaries.Write(batch.pages[segment.first_entry + page.index].id, narrowed.data());
}

}  // namespace longleaf
