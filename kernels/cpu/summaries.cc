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
  std::vector<const std::byte*> queries(kv_.group_heads());
  std::vector<const std::byte*> strips;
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
      queries[h] = kv_.queries.At(slice, row) + h * kv_.query_bytes();
    }
    kv_.kernels.score_keys({queries.data(), kv_.group_heads(), strips.data(),
                            static_cast<int>(strips.size()), kv_.head_size(),
                            kLog2E / std::sqrt(static_cast<float>(kv_.head_size())), scores.data(),
                            stride});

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
  const Plane summaries = kv_.pools.Summaries(slice);
  std::vector<Word> summary(summaries.bytes / sizeof(Word));
  if (start >= 0) {
    const Keys keys = ReadKeys(kv_.SliceOf(batch, segment, start, slice).keys);
    if (rule.selector == Selector::kSketch) {
      Sketch(keys, summary);
    } else {
      Narrow(rule.selector == Selector::kBounds ? Bounds(keys)
                                                : SumRepresentatives(keys, segment, start, slice),
             summary.data());
    }
  }
  summaries.Write(batch.pages[segment.first_entry + page.index].id, summary.data());
}

Summarizer::Keys Summarizer::ReadKeys(const Plane& plane) const {
  Keys keys(kv_.rule().block * kv_.head_size());
  for (int offset = 0; offset < kv_.rule().block; ++offset) {
    kv_.ReadKey(plane, offset, &keys[offset * kv_.head_size()]);
  }
  return keys;
}

void Summarizer::Narrow(const std::vector<float>& numbers, Word* out) const {
  Convert(numbers.data(), DType::kF32, out, kv_.device.type, std::ssize(numbers));
}

std::vector<float> Summarizer::Bounds(const Keys& keys) const {
  const int size = kv_.head_size();
  std::vector<float> bounds(size, INFINITY);
  bounds.resize(2 * size, -INFINITY);
  for (auto key = keys.begin(); key != keys.end(); key += size) {
    for (int i = 0; i < size; ++i) {
      bounds[i] = std::min(bounds[i], key[i]);
      bounds[size + i] = std::max(bounds[size + i], key[i]);
    }
  }
  return bounds;
}

std::vector<float> Summarizer::SumRepresentatives(const Keys& keys, const Segment& segment,
                                                  int start, int slice) const {
  const int size = kv_.head_size();
  std::vector<float> sums(kv_.config.shape.SummaryWidth());
  std::vector<int32_t> best(kv_.rule().representatives);
  for (int h = 0; h < kv_.group_heads(); ++h) {
    const std::span<float> ring = Importance(segment, slice, h);
    kv_.device.FindBest(ring.subspan(start % ring.size(), kv_.rule().block), best);
    std::ranges::sort(best);
    for (const int32_t offset : best) {
      kv_.device.kernels.add_scaled(&keys[offset * size], 1, size, &sums[h * size]);
    }
  }
  return sums;
}

void Summarizer::Sketch(const Keys& keys, std::span<Word> summary) const {
  const SketchLayout layout{kv_.head_size()};
  const std::vector<float> bounds = Bounds(keys);
  std::vector<float> header(layout.header_numbers());
  float widest = 0;
  for (int c = 0; c < layout.channels(); ++c) {
    header[c] = bounds[layout.Channel(c)];
    widest = std::max(widest, bounds[layout.head_size + layout.Channel(c)] - header[c]);
  }
  float& step = header[layout.step_index()];
  step = widest / SketchLayout::kHighestCode;
  if (kv_.device.type == DType::kBF16) step = static_cast<float>(BF16(step));
  Narrow(header, summary.data());

  Word* codes = &summary[header.size() * SizeOf(kv_.device.type) / sizeof(Word)];
  for (auto key = keys.begin(); key != keys.end(); key += layout.head_size) {
    for (int c = 0; c < layout.channels(); ++c) {
      codes[c / SketchLayout::kWordCodes] |=
          SketchLayout::Encode(key[layout.Channel(c)], header[c], step) << SketchLayout::Shift(c);
    }
    codes += layout.key_words();
  }
}

}  // namespace longleaf
