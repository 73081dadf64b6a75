// Drives a PagedKv as the engine would, and as awkwardly as its contract allows: pages are
// scattered and start as NaN, freed places are reused at once, dead entries point nowhere, and the
// sequences' tables are out of order.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <span>
#include <vector>

#include "tests/kernels/attention_reference.h"
#include "tests/kernels/backends.h"

namespace longleaf {

enum class Eviction : uint8_t {
  kNever,
  kWhenSealed,
  kEarly,  // Pages are copied in the background once full, and leave the device once sealed.
};

struct RigOptions {
  Eviction eviction = Eviction::kNever;
  int cache_lines = 0;
  int pages = 96;       // In use at once, in either tier.
  int first_place = 0;  // Device places below it stay unused.
  int max_rows = 384;
  int max_heads = 0;  // At least the widest layer's.
  int max_context = 1 << 14;
  int parts = 1;              // In which a matmul leaves the inputs. Only on CUDA.
  bool reads_blocks = false;  // Slow, since each list waits for the queue.
  bool prefetches = true;     // Otherwise a batch overstates its chains, so that a GPU does not.
  bool scatters = true;       // Otherwise places are taken in ascending order.
  int64_t scratch_bytes = KvConfig().scratch_bytes;
};

// One sequence's share of a step. A chain is committed whole.
struct Work {
  int sequence = 0;
  std::span<const Token> tokens;  // One for each row.

  // A tree has a parent for each node so far, -1 at a root; its rows are the last of those nodes.
  std::vector<int> parents;
  int stored_nodes = 0;   // Nodes whose keys an earlier step has written.
  std::vector<int> path;  // Nodes to commit, all among the rows.
};

using PageBytes = std::vector<std::byte>;

class KvRig {
 public:
  KvRig(Bench& bench, DType type, const AttentionModel& model, const RigOptions& options = {});

  PagedKv& kv() { return *kv_; }

  int Open() { return Open(model_.reading); }
  int Open(Reading reading);
  void Close(int sequence);
  // The longest chain that the rule allows the sequence's next step.
  int Reach(int sequence) const;
  bool OnHost(int sequence, int block) const;

  // Results for each work's rows.
  std::vector<std::vector<Attended>> Step(const std::vector<Work>& works);
  // Runs a chain in steps of at most `chunk` rows.
  std::vector<Attended> Feed(int sequence, std::span<const Token> tokens, int chunk = 256);
  // Writes a chain without attending, which is quick.
  void Load(int sequence, std::span<const Token> tokens);
  // The same, but attends if the rule ranks keys by the attention that they drew.
  void Preload(int sequence, std::span<const Token> tokens);
  // Lengthens a sequence of full pages by more entries for one of them. Never close it afterwards.
  void Repeat(int sequence, int page, int times);

  // Moves all full pages to the host, or back.
  void Swap(int sequence, bool to_device);
  std::vector<PageBytes> Export(int sequence);
  // A sequence with these pages, sealed ones on the host, whose next row has position `resume`.
  int Import(const std::vector<PageBytes>& pages, int resume);

 private:
  struct Page {
    PageRef ref;
    std::optional<int> device;
    std::optional<int> host;
  };
  struct Sequence {
    std::vector<Page> pages;
    int length = 0;
    int imported = 0;
    int state = 0;
    Reading reading;
  };
  // Hands out what was given back last.
  struct Pool {
    std::vector<int> free;
    int Take();
  };

  Page NewPage(bool on_device);
  void Release(std::optional<int>& place, Pool& pool);
  // The pages that rows from `position` on do not need on the device.
  Range FarPages(const Sequence& sequence, int position) const;
  // Those that a chain fills and may also choose, so that the pass must summarize them.
  std::vector<FilledPage> FilledInPass(const std::vector<Work>& works) const;
  bool SummarizesInPass(const Work& work) const;
  void Upload(const std::vector<Work>& works);
  void UploadTokens();
  void RunLayer(int layer, bool attend);
  void Commit(const std::vector<Work>& works);
  void Evict(Sequence& sequence);
  void Collect(int layer, std::vector<Attended>& results);

  Bench& bench_;
  const AttentionModel model_;
  const RigOptions options_;
  const uint64_t replay_key_;
  KvShape shape_;
  std::unique_ptr<PagedKv> kv_;
  std::vector<AttentionLayer> layers_;
  std::vector<Sequence> sequences_;
  Pool ids_;
  Pool device_places_;
  Pool host_places_;
  Pool states_;
  uint32_t serial_ = 0;

  // The step in progress: on the host, and on the device.
  std::vector<Segment> segments_;
  std::vector<const Token*> tokens_;
  Row* device_rows_;
  Segment* device_segments_;
  PageRef* device_pages_;
  FilledPage* device_filled_;
  Batch batch_;
  Tensor qkv_;
  Tensor out_;
};

std::vector<Token> RandomTokens(std::mt19937& random, const AttentionModel& model, int count);

// Outputs, bit for bit, and lists.
testing::AssertionResult Identical(std::span<const Attended> a, std::span<const Attended> b);
// Infinite if either has a NaN.
double LargestDifference(std::span<const Attended> a, std::span<const Attended> b);
// Of the lists that have any blocks.
double ShareOfEqualLists(std::span<const Attended> a, std::span<const Attended> b);

// Unit normal inputs give outputs of up to 4, where rounding to bf16 alone costs 0.008.
// Under int8, even float32 now and then gives a key the code next to the definition's.
inline double AttentionTolerance(DType type, bool int8 = false) {
  if (type != DType::kF32) return 0.03;
  return int8 ? 4e-3 : 1e-4;
}

// bf16 may swap two nearly equal blocks, or a block's representatives.
inline double LeastShareOfEqualLists(DType type) { return type == DType::kF32 ? 1 : 0.95; }

// Compares the lists and the outputs of a sequence whose sealed pages go to the host.
void ExpectTheDefinition(Bench& bench, DType type, const AttentionModel& model,
                         std::span<const Token> tokens, int chunk = 256);

inline AttentionRule IndexRule(int block, int local_blocks, int top_k, int index_size) {
  return {.block = block,
          .window = local_blocks * block,
          .selector = Selector::kIndex,
          .retrieve = top_k - local_blocks,
          .index_size = index_size};
}

struct NamedRule {
  const char* name;
  AttentionRule rule;
  bool int8 = false;
};

// Each selector with each position rule, on blocks of 16.
std::vector<NamedRule> RetrievalRules();
// Those, dense attention and a window.
std::vector<NamedRule> EveryRule();

}  // namespace longleaf
