#include "bench/gpu/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/status.h"

namespace longleaf {
namespace {

constexpr int kTreeNodes = 32;

// Microseconds for a layer, in the standalone prototype of retrieval's kernels.
struct PrototypeTimes {
  int one_row;
  int eight_rows;
  int tree;
  int prefill;
};

struct Scenario {
  AttentionRule rule;
  int sequences = 1;
  int length = 0;  // Of each, in whole pages.
  bool host_tier = false;
  int cache_lines = 0;
  bool int8 = false;
};

// A store of several layers, which holds sequences of one length, and a step on their last tokens.
class FilledStore {
 public:
  FilledStore(const Setup& setup, const Scenario& scenario)
      : setup_(setup),
        scenario_(scenario),
        rule_(scenario.rule),
        pages_(scenario.length / rule_.block),
        max_rows_(std::max(setup.step_rows, setup.context)),
        layers_(setup.Copies(rule_.retrieves() ? RetrievalBytes() : Bytes(scenario.length))),
        rig_(setup, /*exact=*/true, {1, 1, 1, 1}),
        qkv_(rig_.NewTensor(DType::kF32, max_rows_,
                            setup.qkv_width() + (setup.kv_heads + 1) * rule_.index_size)),
        gain_(rig_.NewArray(std::vector<float>(setup.head_size, 1))),
        out_(rig_.NewTensor(DType::kBF16, max_rows_, setup.attended_width())),
        rows_(rig_.NewArray(std::vector<Row>(max_rows_))),
        segments_(rig_.NewArray(std::vector<Segment>(max_rows_))) {
    const int count = scenario.sequences * pages_;
    // Neighbouring pages lie far apart, as in a pool that has been in use.
    for (int id = 0; id < count; ++id) {
      table_.push_back({id, id % 2 == 0 ? id / 2 : count - 1 - id / 2, 1});
    }
    device_table_ = rig_.NewArray(table_);
    KvConfig config{.shape = shape(),
                    .capacity = {count, scenario.host_tier ? count : 0, count, scenario.cache_lines,
                                 scenario.sequences},
                    .max_rows = max_rows_,
                    .max_heads = setup.kv_heads,
                    .max_context = scenario.length};
    for (int i = 0; i < setup.head_size; i += 2) {
      config.rotary.frequencies.push_back(std::pow(5e5, -1.0 * i / setup.head_size));
    }
    for (int slice = 0; slice < config.shape.slices; ++slice) {
      config.summary_of_slice.push_back(rule_.indexed() ? slice / setup.kv_heads : slice);
    }
    kv_ = Must(rig_.backend().CreateKv(config));
    for (int sequence = 0; sequence < scenario.sequences; ++sequence) Fill(sequence);
  }

  int layers() const { return layers_; }
  KvShape shape() const {
    return {DType::kBF16, setup_.head_size, setup_.group_heads, layers_ * setup_.kv_heads,
            rule_,        layers_,          scenario_.int8};
  }
  // Of that many keys and values of every sequence, in one layer.
  int64_t Bytes(int keys) const {
    const KvShape head = {.head_size = setup_.head_size, .rule = rule_, .int8 = scenario_.int8};
    return head.SliceBytes() / rule_.block * scenario_.sequences * keys * setup_.kv_heads;
  }
  int RetrievedKeys() const { return rule_.sinks + rule_.window + rule_.retrieve * rule_.block; }
  // The keys that one row of each sequence reads in a layer, and the summaries that it scores.
  int64_t RetrievalBytes() const {
    const KvShape layer = {.head_size = setup_.head_size,
                           .group_heads = setup_.group_heads,
                           .slices = setup_.kv_heads,
                           .rule = rule_,
                           .layers = 1};
    return Bytes(RetrievedKeys()) + layer.PageSummaryBytes() * scenario_.sequences *
                                        rule_.SealedBlocks(scenario_.length - 1);
  }

  // Makes each sequence's last `count` slots the step: a chain, or a binary tree.
  void Step(int count, bool tree = false) {
    Begin({0, scenario_.sequences}, {scenario_.length - count, scenario_.length}, tree);
  }

  double TimePrepare() {
    return rig_.Time(1, [&](int /*copy*/) { kv_->Prepare(batch_); });
  }
  double TimeWrite() {
    return rig_.Time(layers_, [&](int layer) { Write(layer); });
  }
  double TimeAttend() {
    const Tensor out = out_.Rows({0, batch_.row_count});
    return rig_.Time(layers_, [&](int layer) { kv_->Attend(batch_, Layer(layer), out); });
  }
  double TimeKeep(const std::vector<int32_t>& rows) {
    return rig_.TimeLaunches([&] { kv_->Keep(batch_, rows); });
  }
  // The first sequence's last pages.
  double TimeSummarize(int count) {
    std::vector<FilledPage> pages;
    for (int page = pages_ - count; page < pages_; ++page) pages.push_back({0, page});
    return rig_.TimeLaunches([&] { kv_->Summarize(batch_, pages); });
  }

  // The first sequence's sealed pages.
  std::vector<PageCopy> SealedPages(bool to_device) const {
    std::vector<PageCopy> copies;
    for (int block = 0; block < rule_.SealedBlocks(scenario_.length - 1); ++block) {
      const int page = rule_.sinks / rule_.block + block;
      copies.push_back({table_[page].home, page, to_device ? 1 : 0, page * rule_.block});
    }
    return copies;
  }
  double TimeCopies(const std::vector<PageCopy>& copies) {
    return rig_.TimeLaunches([&] { kv_->Copy(copies); });
  }
  void MoveSealedPagesToTheHost() {
    const std::vector<PageCopy> copies = SealedPages(/*to_device=*/false);
    kv_->Copy(copies);
    std::vector<PageRef> table = table_;
    for (const PageCopy& copy : copies) table[copy.host_place].home = ~copy.host_place;
    rig_.backend().Upload(device_table_, table.data(), table.size() * sizeof(PageRef));
  }

 private:
  AttentionLayer Layer(int index) const {
    AttentionLayer layer = {index * setup_.kv_heads, setup_.kv_heads};
    if (rule_.indexed()) layer.index_query_gain = layer.index_key_gain = gain_;
    return layer;
  }
  void Write(int layer) { kv_->Write(batch_, Layer(layer), qkv_.Rows({0, batch_.row_count})); }

  void Fill(int sequence) {
    const int chunk = rule_.selector == Selector::kRepresentatives ? rule_.block
                      : rule_.summarizes()                         ? rule_.window
                                                                   : max_rows_;
    for (int first = 0; first < scenario_.length; first += chunk) {
      const int end = std::min(first + chunk, scenario_.length);
      Begin({sequence, sequence + 1}, {first, end}, /*tree=*/false);
      if (!rule_.summarizes()) continue;
      std::vector<FilledPage> filled;
      for (int at = first; at < end; at += rule_.block) filled.push_back({0, at / rule_.block});
      kv_->Summarize(batch_, filled);
    }
  }

  void Begin(Range sequences, Range slots, bool tree) {
    std::vector<Row> rows;
    std::vector<Segment> segments;
    for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      const int first = static_cast<int>(rows.size());
      for (int i = 0; i < slots.size(); ++i) {
        Row row{0, slots.begin + i, slots.begin + i, sequence - sequences.begin};
        if (tree) {
          row.ancestors = uint64_t{1} << i | (i > 0 ? rows[first + (i - 1) / 2].ancestors : 0);
          row.position = slots.begin + std::popcount(row.ancestors) - 1;
        }
        rows.push_back(row);
      }
      segments.push_back(
          {first, slots.size(), slots.begin, slots.begin, sequence * pages_, sequence});
    }
    batch_ = {rows_, segments_, device_table_, static_cast<int>(rows.size())};
    batch_.Survey(rule_, segments);
    segments.resize(rows.size());
    rig_.backend().Upload(rows_, rows.data(), rows.size() * sizeof(Row));
    rig_.backend().Upload(segments_, segments.data(), segments.size() * sizeof(Segment));
    kv_->Prepare(batch_);
    for (int layer = 0; layer < layers_; ++layer) Write(layer);
  }

  const Setup setup_;
  const Scenario scenario_;
  const AttentionRule rule_;
  const int pages_;  // Of each sequence.
  const int max_rows_;
  const int layers_;
  Rig rig_;
  const Tensor qkv_;
  const float* const gain_;  // Of the index's norms.
  const Tensor out_;
  Row* const rows_;
  Segment* const segments_;
  std::vector<PageRef> table_;
  PageRef* device_table_ = nullptr;
  std::unique_ptr<PagedKv> kv_;
  Batch batch_;
};

class AttentionBench {
 public:
  AttentionBench(const Setup& setup, Report& report, std::ostream& cases)
      : setup_(setup), report_(report), cases_(cases) {}

  void Dense() const {
    report_.Heading("Dense attention, one layer");
    Decode(1, setup_.context);
    Decode(1, setup_.long_context);
    Decode(setup_.batch, setup_.context / 4);
    Decode(setup_.batch, setup_.context);
    Decode(setup_.large_batch, std::max(setup_.context / 32, AttentionRule().block));
    Prefill(setup_.context / 4);
    Prefill(setup_.context);
    PrefillLastStep(setup_.long_context);
  }

  void Int8() const {
    report_.Heading("Dense attention with int8 keys and values, one layer");
    for (const auto& [sequences, keys] :
         {std::pair(1, setup_.long_context), std::pair(setup_.batch, setup_.context)}) {
      FilledStore store(setup_, {.sequences = sequences, .length = keys, .int8 = true});
      store.Step(1);
      report_.Add(Cat("decode ", sequences, " x ", keys, " keys"), store.TimeAttend(),
                  {1.0 * store.Bytes(keys)});
    }
    const int rows = setup_.context;
    FilledStore store(setup_, {.length = rows, .int8 = true});
    store.Step(rows);
    report_.Add(Cat("prefill, rows: ", rows), store.TimeAttend(),
                {.flops = Flops(0.5 * rows * rows)});
  }

  void TreesAndUpkeep() const {
    report_.Heading(Cat("Trees and upkeep, at ", setup_.context, " keys"));
    FilledStore store(setup_, {.length = setup_.context});
    for (const bool tree : {false, true}) {
      store.Step(kTreeNodes, tree);
      report_.Add(Cat("verify a ", tree ? "tree" : "chain", " of ", kTreeNodes), store.TimeAttend(),
                  {1.0 * store.Bytes(setup_.context), Flops(1.0 * kTreeNodes * setup_.context)});
    }
    report_.Add("angles and plan, once a step", store.TimePrepare(), {});
    report_.Add(Cat("keep a path of 5, in ", store.layers(), " layers"),
                store.TimeKeep({0, 2, 6, 14, 30}), {});
    for (const int rows : {1, setup_.step_rows}) {
      store.Step(rows);
      report_.Add(Cat("rotate and write, rows: ", rows), store.TimeWrite(),
                  {6.0 * rows * setup_.qkv_width()});
    }
  }

  // The prototype's figures leave out the window, which these rows include.
  void Sketches(int length, const PrototypeTimes& prototype) const {
    report_.Heading(Cat("Retrieval by sketch, at ", length, " keys"));
    const auto beside = [](const std::string& name, int microseconds) {
      return Cat(name, " (prototype on an H100: ", microseconds, ")");
    };
    FilledStore store(setup_, {Rule(Selector::kSketch), 1, length});
    const Work reading = {1.0 * store.RetrievalBytes()};
    store.Step(1);
    report_.Add(beside("decode", prototype.one_row), store.TimeAttend(), reading);
    for (const auto& [nodes, time] :
         {std::pair(8, prototype.eight_rows), std::pair(kTreeNodes, prototype.tree)}) {
      store.Step(nodes, /*tree=*/true);
      report_.Add(beside(Cat("verify a tree of ", nodes), time), store.TimeAttend(), reading);
    }
    const int rows = setup_.step_rows;
    store.Step(rows);
    report_.Add(beside(Cat("prefill, rows: ", rows), prototype.prefill), store.TimeAttend(),
                {.flops = Flops(1.0 * rows * store.RetrievedKeys())});
    const int pages = length / setup_.retrieval.block / 4;
    report_.Add(Cat("summarise ", pages, " pages, for each layer"),
                store.TimeSummarize(pages) / store.layers(), {});
  }

  void Retrieval(Selector selector, std::string_view name) const {
    const bool weighs_keys = selector == Selector::kRepresentatives;
    report_.Heading(Cat("Retrieval by ", name, ", at ", setup_.long_context, " keys"));
    FilledStore store(setup_, {Rule(selector), 1, setup_.long_context});
    store.Step(1);
    report_.Add("decode", store.TimeAttend(), {1.0 * store.RetrievalBytes()});
    const std::string layers = Cat(", in ", store.layers(), " layers");
    if (weighs_keys) report_.Add("add a row's importance" + layers, store.TimeKeep({0}), {});
    report_.Add("summarise a page" + layers, store.TimeSummarize(1), {});
    store.Step(kTreeNodes, /*tree=*/true);
    report_.Add(Cat("verify a tree of ", kTreeNodes), store.TimeAttend(), {});
    const int rows = weighs_keys ? setup_.retrieval.block : setup_.retrieval.window;
    store.Step(rows);
    report_.Add(Cat("prefill, rows: ", rows), store.TimeAttend(),
                {.flops = Flops(1.0 * rows * store.RetrievedKeys())});
  }

  // MiniMax M3's shape, when the sizes are the default ones.
  void Index() const {
    Setup setup = setup_;
    setup.kv_heads = CeilDiv(setup_.kv_heads, 2);
    setup.group_heads = 4 * setup_.group_heads;
    const int block = 2 * setup.retrieval.block;
    const int length = setup.long_context;
    const AttentionRule rule = {.block = block,
                                .window = block,
                                .selector = Selector::kIndex,
                                .retrieve = std::min(15, setup.retrieval.retrieve),
                                .index_size = setup.head_size};
    report_.Heading(Cat("A learned index for ", setup.kv_heads, " groups of ", setup.group_heads,
                        " heads, at ", length, " keys"));
    FilledStore store(setup, {rule, 1, length});
    store.Step(1);
    report_.Add("decode", store.TimeAttend(), {1.0 * store.RetrievalBytes()});
    store.Step(kTreeNodes, /*tree=*/true);
    report_.Add(Cat("verify a tree of ", kTreeNodes), store.TimeAttend(), {});
    const int rows = setup.step_rows;
    store.Step(rows);
    const double scoring = 2.0 * (length - 0.5 * rows) * setup.kv_heads * rule.index_size;
    const double attending = 4.0 * (rule.retrieve + 0.5) * block * setup.attended_width();
    report_.Add(Cat("prefill, rows: ", rows), store.TimeAttend(),
                {.flops = rows * (scoring + attending)});
  }

  void Tiers() const {
    const int length = setup_.long_context / 4;
    report_.Heading(Cat("The host tier, at ", length, " keys"));
    const AttentionRule rule = Rule(Selector::kBounds);
    for (const bool cached : {true, false}) {
      FilledStore store(setup_, {rule, 1, length, true, cached ? 2 * rule.retrieve : 0});
      store.MoveSealedPagesToTheHost();
      store.Step(1);
      const double fetched = cached ? 0 : 1.0 * store.Bytes(rule.retrieve * rule.block);
      report_.Add(cached ? "decode, every block in the cache" : "decode, every block from the host",
                  store.TimeAttend(), {1.0 * store.RetrievalBytes() - fetched, 0, fetched});
      if (cached) continue;
      for (const bool to_device : {false, true}) {
        const std::vector<PageCopy> copies = store.SealedPages(to_device);
        const int64_t bytes = store.shape().HostPageBytes();
        report_.Add(Cat("copy a page of ", bytes >> 10, " KiB to the ", to_device ? "GPU" : "host"),
                    store.TimeCopies(copies) / std::ssize(copies), {.link_bytes = 1.0 * bytes});
      }
    }
  }

 private:
  // For that many (row, key) pairs.
  double Flops(double pairs) const { return 4 * pairs * setup_.attended_width(); }

  AttentionRule Rule(Selector selector) const {
    AttentionRule rule = setup_.retrieval;
    rule.selector = selector;
    rule.representatives = selector == Selector::kRepresentatives ? 4 : 0;
    return rule;
  }

  void Decode(int sequences, int keys) const {
    FilledStore store(setup_, {.sequences = sequences, .length = keys});
    report_.Add(Cat("decode ", sequences, " x ", keys, " keys"),
                TimeDense(store, sequences, 1, keys), {1.0 * store.Bytes(keys)});
  }

  void Prefill(int rows) const {
    FilledStore store(setup_, {.length = rows});
    report_.Add(Cat("prefill, rows: ", rows), TimeDense(store, 1, rows, rows),
                {.flops = Flops(0.5 * rows * rows)});
  }

  void PrefillLastStep(int keys) const {
    const int rows = setup_.step_rows;
    FilledStore store(setup_, {.length = keys});
    store.Step(rows);
    report_.Add(Cat("prefill, rows: ", rows, ", the last of ", keys, " keys"), store.TimeAttend(),
                {.flops = Flops(rows * (keys - 0.5 * rows))});
  }

  double TimeDense(FilledStore& store, int sequences, int rows, int keys) const {
    store.Step(rows);
    const double seconds = store.TimeAttend();
    for (const int size : {sequences, rows, keys, setup_.kv_heads, setup_.group_heads,
                           setup_.head_size, store.layers()}) {
      cases_ << size << ' ';
    }
    cases_ << seconds << '\n' << std::flush;
    return seconds;
  }

  const Setup& setup_;
  Report& report_;
  std::ostream& cases_;
};

}  // namespace

void TimeAttention(const Setup& setup, Report& report, std::ostream& cases) {
  const AttentionBench bench(setup, report, cases);
  bench.Dense();
  bench.Int8();
  bench.TreesAndUpkeep();
  bench.Sketches(setup.long_context, {31, 53, 86, 4630});
  bench.Sketches(8 * setup.long_context, {97, 130, 265, 19170});
  bench.Retrieval(Selector::kBounds, "bounds");
  bench.Retrieval(Selector::kRepresentatives, "representatives");
  bench.Index();
  bench.Tiers();
}

}  // namespace longleaf
