#include "kernels/cpu/slice_cache.h"

#include <algorithm>
#include <cstring>

namespace longleaf {

SliceCache::SliceCache(const KvPools& pools, const KvConfig& config, int slice, std::byte* lines)
    : pools_(pools),
      slice_bytes_(config.shape.SliceBytes()),
      slice_(slice),
      bytes_(lines),
      lines_(config.capacity.cache_lines) {}

FetchCounts SliceCache::Fetch(std::vector<PageRef>& pages) {
  ++step_;
  std::ranges::sort(pages, {}, &PageRef::home);
  pages.erase(std::ranges::unique(pages, {}, &PageRef::home).begin(), pages.end());
  const auto hits = static_cast<int64_t>(std::erase_if(pages, [&](PageRef page) {
    const int line = Find(page);
    if (line >= 0) lines_[line].usage.Use(step_);
    return line >= 0;
  }));
  if (pages.empty()) return {.hits = hits};

  victims_.clear();
  for (int32_t line = 0; line < std::ssize(lines_); ++line) {
    const LineUsage& usage = lines_[line].usage;
    if (usage.step != step_) victims_.emplace_back(usage.CountAt(step_), line);
  }
  const size_t copies = std::min(pages.size(), victims_.size());
  std::ranges::partial_sort(victims_, victims_.begin() + copies);
  for (size_t i = 0; i < copies; ++i) {
    const int32_t line = victims_[i].second;
    const int32_t place = pages[i].host_place();
    std::memcpy(bytes_ + line * slice_bytes_, Locate(pages[i]), slice_bytes_);
    lines_[line] = {place, pages[i].serial, {step_, 1}};
    if (std::cmp_greater_equal(place, line_of_.size())) line_of_.resize(place + 1, -1);
    line_of_[place] = line;
  }
  return {.hits = hits, .misses = static_cast<int64_t>(pages.size())};
}

std::byte* SliceCache::Locate(PageRef page) const {
  const int line = Find(page);
  return line >= 0 ? bytes_ + line * slice_bytes_ : pools_.Page(page) + slice_ * slice_bytes_;
}

int SliceCache::Find(PageRef page) const {
  const int32_t place = page.host_place();
  const int line = std::cmp_less(place, line_of_.size()) ? line_of_[place] : -1;
  return line >= 0 && lines_[line].host_place == place && lines_[line].serial == page.serial ? line
                                                                                             : -1;
}

}  // namespace longleaf
