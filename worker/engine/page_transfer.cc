#include "worker/engine/page_transfer.h"

#include "base/status.h"
#include "worker/model/sharding.h"

namespace longleaf {

PageTransfer::PageTransfer(RankGroup& group, PageStore& store, Planner& planner)
    : group_(group), store_(store), planner_(planner) {
  const Setup& setup = group.leader().setup();
  const std::vector<KvShape> shapes = setup.LayoutOf(0).shapes;
  pieces_.assign(setup.ranks, std::vector<std::vector<Piece>>(shapes.size()));
  page_bytes_ = std::ssize(shapes);
  for (int pool = 0; pool < std::ssize(shapes); ++pool) {
    const int64_t slice = shapes[pool].SliceBytes() + shapes[pool].SummaryBytes();
    for (int layer = 0; layer < std::ssize(setup.pool_of_layer); ++layer) {
      if (setup.pool_of_layer[layer] != pool) continue;
      for (int rank = 0; rank < setup.ranks; ++rank) {
        const Range heads = KvHeadsOf(setup.spec, layer, rank, setup.ranks);
        pieces_[rank][pool].push_back({page_bytes_ + heads.begin * slice, heads.size() * slice});
      }
      page_bytes_ += setup.AttentionOf(pool).kv_heads * slice;
    }
  }
}

absl::StatusOr<std::vector<std::string>> PageTransfer::Export(std::span<const int> pages) {
  const int pools = static_cast<int>(store_.pools().size());
  std::vector<std::string> bytes(pages.size(), std::string(page_bytes_, 0));
  StepPlan plan = planner_.Take();
  for (int pool = 0; pool < pools; ++pool) {
    for (size_t i = 0; i < pages.size(); ++i) {
      if (!store_.pools()[pool].HasHome(pages[i])) continue;
      bytes[i][pool] = 1;
      plan.pools[pool].exports.push_back(store_.Ref(pool, pages[i]));
    }
  }
  const bool has_exports = plan.HasExports();
  RETURN_IF_ERROR(group_.Run(std::move(plan)));
  if (!has_exports) return bytes;

  ASSIGN_OR_RETURN(const std::vector<std::string> exports, group_.CollectExports());
  for (size_t rank = 0; rank < exports.size(); ++rank) {
    std::string_view rest = exports[rank];
    for (int pool = 0; pool < pools; ++pool) {
      for (std::string& page : bytes) {
        if (page[pool] == 0) continue;
        for (const auto& [offset, size] : pieces_[rank][pool]) {
          if (size > std::ssize(rest)) return InvalidArgument("rank ", rank, " sent too few bytes");
          rest.remove_prefix(rest.copy(&page[offset], size));
        }
      }
    }
  }
  return bytes;
}

absl::Status PageTransfer::Check(std::string_view bytes) const {
  if (std::ssize(bytes) != page_bytes_) {
    return InvalidArgument("a page has ", bytes.size(), " bytes instead of ", page_bytes_);
  }
  for (size_t pool = 0; pool < store_.pools().size(); ++pool) {
    if (bytes[pool] == 0 && !store_.pools()[pool].spec().slides()) {
      return InvalidArgument("a page lacks some of its layers");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> PageTransfer::Import(const HashChain& hashes, Tokens tokens, int first,
                                          std::span<const std::string> pages) {
  const int pools = static_cast<int>(store_.pools().size());
  std::vector<int> adopted;
  bool fits = true;
  for (int index = first; fits && index < first + std::ssize(pages); ++index) {
    if (const std::optional<int> page = store_.FindPage(hashes, tokens, index)) {
      store_.SetKept(*page, true);
      continue;
    }
    std::array<bool, kMaxPools> present{};
    for (int pool = 0; pool < pools; ++pool) present[pool] = pages[index - first][pool] != 0;
    fits = store_.Adopt(hashes, tokens, index, present).has_value();
    if (fits) adopted.push_back(index);
  }

  // Only now are their homes known: a later page may have pushed an earlier one off the device.
  StepPlan plan = planner_.Take();
  std::array<std::vector<std::string_view>, kMaxPools> sources;
  for (const int index : adopted) {
    const std::optional<int> page = store_.FindPage(hashes, tokens, index);
    for (int pool = 0; page && pool < pools; ++pool) {
      if (!store_.pools()[pool].HasHome(*page)) continue;
      plan.pools[pool].imports.push_back({store_.Ref(pool, *page), index * store_.page_tokens()});
      sources[pool].push_back(pages[index - first]);
    }
    fits &= page.has_value();
  }
  RETURN_IF_ERROR(group_.Run(std::move(plan), [&](int rank, StepPlan& own) {
    for (int pool = 0; pool < pools; ++pool) {
      std::vector<std::byte>& slices = own.pools[pool].import_bytes;
      slices.clear();
      if (!sources[pool].empty()) slices.reserve(sources[pool].size() * sources[pool][0].size());
      for (const std::string_view bytes : sources[pool]) {
        for (const auto& [offset, size] : pieces_[rank][pool]) {
          const auto piece = std::as_bytes(std::span(bytes).subspan(offset, size));
          slices.insert(slices.end(), piece.begin(), piece.end());
        }
      }
    }
  }));
  return fits;
}

}  // namespace longleaf
