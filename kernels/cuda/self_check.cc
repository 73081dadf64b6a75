#include "kernels/cuda/self_check.h"

#include <map>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/check.h"
#include "base/log.h"
#include "base/status.h"
#include "kernels/cuda/matmul/matmul.h"
#include "kernels/cuda/paged_kv.h"
#include "kernels/cuda/row_ops.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

// Deep enough to go round the ring of stages that each row count gets.
struct MatmulCase {
  int rows;
  int inputs;
};
constexpr MatmulCase kMatmulCases[] = {{5, 3072}, {40, 1280}, {80, 1280}};
constexpr int kGatedOutputs = 32;
constexpr int kPlainInputs = 256;  // Four parts.
constexpr int kPlainOutputs = 64;

// So small a matmul would get only the smallest tile, so each is asked for by name.
constexpr int kTileRows = 128;
constexpr int kTileLines = 256;
constexpr int kTileInputs = 128;

// One for each loop that widens codes in the ring, with a row count of its own.
struct CodedCase {
  const char* name;
  WeightFormat format;
  int rows;
};
constexpr CodedCase kCodedCases[] = {
    {"FP8", {Element::kE4M3, 128}, 3},
    {"FP8 in short groups", {Element::kE4M3, 32}, 12},
    {"int4", {.element = Element::kInt4, .group = 128, .zero_points = true}, 24},
    {"int4 in short groups", {Element::kInt4, 32}, 40},
    {"E2M1", {Element::kE2M1, 16}, 5},
    {"widened weights", {Element::kE4M3, 128}, 264}};
constexpr int kCodedInputs = 512;  // Too few to split, which would keep many rows in the ring.
constexpr int kCodedOutputs = 32;

// A prompt's chunk and a decoded row follow a whole split of keys, which they share.
constexpr int kPageTokens = 64;
constexpr int kSharedPages = 8;
constexpr int kChunkRows = 100;
constexpr int kPages = kSharedPages + CeilDiv(kChunkRows, kPageTokens) + 1;

constexpr int kNumbers = 848 << 10;                                   // For all the cases' tensors.
constexpr int kWeights = 2 * kGatedOutputs * kMatmulCases[0].inputs;  // The largest matrix's.

// Each case's output, by a name for the log.
using Results = std::map<std::string, std::vector<std::byte>>;

// Any two of them are also a float32 of the same size.
std::vector<BF16> RandomNumbers(int count, float limit) {
  std::minstd_rand random;
  std::uniform_real_distribution<float> uniform(-limit, limit);
  std::vector<BF16> numbers(count);
  for (BF16& number : numbers) number = BF16(uniform(random));
  return numbers;
}

size_t Bytes(Tensor tensor) { return tensor.Row(tensor.rows) - tensor.data; }

class Cases {
 public:
  static absl::StatusOr<Cases> Create(CudaDevice& device) {
    // Its own, because the back end's may use cuBLASLt, whose bits are not the kernels'.
    ASSIGN_OR_RETURN(CudaMatmul matmul, CudaMatmul::Create(device, /*exact=*/true));
    ASSIGN_OR_RETURN(PersistentMatmul persistent, PersistentMatmul::Create(device));
    Cases cases(device, std::move(matmul), std::move(persistent));
    ASSIGN_OR_RETURN(cases.memory_, device.Allocate(kNumbers * sizeof(BF16), "the kernels' check"));
    return cases;
  }

  absl::StatusOr<Results> Run(bool hopper) {
    device_->set_hopper(hopper);
    // Over the last run's outputs too, or a kernel that wrote nothing would pass.
    device_->Upload(memory_.get(), numbers_.data(), std::span(numbers_).size_bytes());
    taken_ = 0;
    Results results;
    for (const MatmulCase shape : kMatmulCases) RETURN_IF_ERROR(RunMatmuls(shape, results));
    for (const bool gated : {false, true}) RETURN_IF_ERROR(RunEveryTile(gated, results));
    for (const CodedCase& coded : kCodedCases) RETURN_IF_ERROR(RunCodes(coded, results));
    for (const int head_size : {64, 128}) RETURN_IF_ERROR(RunAttention(head_size, results));
    RETURN_IF_ERROR(RunAttention(64, results, /*sink_logits=*/true));
    return results;
  }

 private:
  Cases(CudaDevice& device, CudaMatmul matmul, PersistentMatmul persistent)
      : device_(&device), matmul_(std::move(matmul)), persistent_(std::move(persistent)) {}

  // Full of random numbers.
  Tensor Take(DType type, int rows, int columns) {
    const Tensor tensor = {memory_.get() + taken_, type, rows, columns, columns};
    taken_ += RoundUp<size_t>(Bytes(tensor), 256);
    LONGLEAF_CHECK(taken_ <= kNumbers * sizeof(BF16));
    return tensor;
  }

  template <class T>
  const T* Upload(const std::vector<T>& items) {
    const size_t bytes = std::span(items).size_bytes();
    const Tensor room = Take(DType::kF32, 1, static_cast<int>(bytes / sizeof(float)));
    device_->Upload(room.data, items.data(), bytes);
    return room.Row<T>(0);
  }

  absl::StatusOr<Matrix> LoadMatrix(int outputs, int inputs, bool gated) {
    const Tensor all = {reinterpret_cast<std::byte*>(weights_.data()), DType::kBF16,
                        kWeights / inputs, inputs, inputs};
    const Tensor first = all.Rows({0, outputs});
    if (!gated) return matmul_.LoadMatrix({.experts = {{first}}});
    return matmul_.LoadMatrix(
        {.experts = {{first, all.Rows({outputs, 2 * outputs})}}, .gating = Gating()});
  }

  void Download(Tensor tensor, std::vector<std::byte>& result) {
    result.resize(Bytes(tensor));
    device_->Download(result.data(), tensor.data, result.size());
  }

  // Each kernel reads what the one before it wrote, so their dependency waits are checked too.
  absl::Status RunMatmuls(MatmulCase shape, Results& results) {
    const int rows = shape.rows;
    ASSIGN_OR_RETURN(const Matrix gated, LoadMatrix(kGatedOutputs, shape.inputs, true));
    ASSIGN_OR_RETURN(const Matrix plain, LoadMatrix(kPlainOutputs, kPlainInputs, false));
    const Tensor x = Take(DType::kBF16, rows, gated.inputs);
    const Tensor hidden = Take(DType::kBF16, rows, kPlainInputs);
    const Tensor residual = Take(DType::kF32, rows, kPlainOutputs);
    matmul_.Multiply(x, gated, hidden.Columns({0, kGatedOutputs}));
    const PartialSums sums =
        matmul_.MultiplyInParts(hidden, plain, Take(DType::kF32, rows, kPlainOutputs));
    QueueAddAndNorm(*device_, residual, {sums}, Take(DType::kF32, 1, kPlainOutputs).Row<float>(0),
                    1e-5F, Take(DType::kBF16, rows, kPlainOutputs));
    Download(hidden, results[Cat("the gated matmul of ", rows, " rows")]);
    Download(residual, results[Cat("the matmul of ", rows, " rows")]);
    return device_->Wait();
  }

  absl::Status RunEveryTile(bool gated, Results& results) {
    ASSIGN_OR_RETURN(const Matrix weights,
                     LoadMatrix(kTileLines / (gated ? 2 : 1), kTileInputs, gated));
    const Tensor x = Take(DType::kBF16, kTileRows, kTileInputs);
    const Tensor out = Take(gated ? DType::kBF16 : DType::kF32, kTileRows, weights.outputs);
    if (!device_->hopper()) matmul_.Multiply(x, weights, out);
    for (const PersistentTile tile : PersistentTiles(gated)) {
      if (device_->hopper()) {
        device_->Check(cudaMemsetAsync(out.data, 0, Bytes(out), device_->stream()), "clearing");
        persistent_.Queue(MatmulProblem::Of(x, weights, {}, out),
                          {.tile = tile, .shares_weights = tile.rows < kTileRows});
      }
      Download(
          out,
          results[Cat(gated ? "the gated" : "the", " tile of ", tile.rows, " x ", tile.lines)]);
    }
    return device_->Wait();
  }

  // Any bytes are codes.
  absl::Status RunCodes(const CodedCase& coded, Results& results) {
    const int groups = coded.format.Groups(kCodedInputs);
    std::vector<float> scales(kCodedOutputs * groups);
    std::vector<uint8_t> zero_points(scales.size());
    for (size_t i = 0; i < scales.size(); ++i) {
      scales[i] = static_cast<float>(weights_[i]);
      zero_points[i] = weights_[i].bits % 16;
    }
    WeightTensor codes;
    codes.format = coded.format;
    codes.rows = kCodedOutputs;
    codes.columns = kCodedInputs;
    codes.data = reinterpret_cast<const std::byte*>(weights_.data());
    codes.row_bytes = kCodedInputs;
    codes.scales = scales.data();
    codes.zero_points = zero_points.data();
    codes.scale_stride = groups;
    ASSIGN_OR_RETURN(const Matrix weights, matmul_.LoadMatrix({.experts = {{codes}}}));
    const Tensor x = Take(DType::kBF16, coded.rows, kCodedInputs);
    const Tensor out = Take(DType::kF32, coded.rows, kCodedOutputs);
    matmul_.Multiply(x, weights, out);
    Download(out, results[Cat("the matmul of ", coded.name)]);
    return device_->Wait();
  }

  Batch UploadBatch() {
    constexpr int kCommitted = kSharedPages * kPageTokens;
    std::vector<Row> rows(kChunkRows + 1, {0, kCommitted, kCommitted, 1});
    for (int i = 0; i < kChunkRows; ++i) rows[i] = {0, kCommitted + i, kCommitted + i, 0};
    std::vector<Segment> segments(rows.size());
    segments[0] = {0, kChunkRows, kCommitted, kCommitted, 0, 0};
    segments[1] = {kChunkRows, 1, kCommitted, kCommitted, kPages - 1, 1};
    std::vector<PageRef> table;
    for (int page = 0; page < kPages - 1; ++page) table.push_back({page, page, 1});
    for (int page = 0; page < kSharedPages; ++page) table.push_back({page, page, 1});
    table.push_back({kPages - 1, kPages - 1, 1});
    return {Upload(rows), Upload(segments), Upload(table), kChunkRows + 1};
  }

  // A bf16 output would hide the last bits of the scores. So every other row's scores with the new
  // keys get a large common term, beside which a rounding is large enough to show.
  Tensor UploadQkv(int rows, int query_columns, int head_size) {
    constexpr float kLarge = 256;
    const Tensor qkv = Take(DType::kF32, rows, query_columns + 2 * head_size);
    std::vector<float> numbers(Bytes(qkv) / sizeof(float));
    Convert(&numbers_[kNumbers / 2], DType::kBF16, numbers.data(), DType::kF32,
            std::ssize(numbers));
    for (int row = 0; row < rows; ++row) {
      float* queries = &numbers[row * qkv.stride];
      for (int i = 0; i < query_columns; i += head_size) queries[i] = row % 2 == 0 ? 0 : kLarge;
      queries[query_columns] = kLarge;  // The key's.
    }
    device_->Upload(qkv.data, numbers.data(), Bytes(qkv));
    return qkv;
  }

  absl::Status RunAttention(int head_size, Results& results, bool sink_logits = false) {
    const Batch batch = UploadBatch();
    // Small heads have a third warpgroup, which a second query head gives work.
    const KvShape shape = {.head_size = head_size,
                           .group_heads = 128 / head_size,
                           .slices = 1,
                           .rule = {.block = kPageTokens},
                           .layers = 1};
    const KvConfig config = {.shape = shape,
                             .capacity = {.device_pages = kPages, .page_ids = kPages, .states = 2},
                             .max_rows = batch.row_count,
                             .max_heads = 1,
                             .max_context = kPages * kPageTokens};
    ASSIGN_OR_RETURN(const std::unique_ptr<PagedKv> kv, CreateCudaKv(*device_, config));
    for (int page = 0; page < kSharedPages; ++page) {
      kv->Import({page, page, 1}, page * kPageTokens,
                 std::as_bytes(std::span(numbers_))
                     .subspan(page * shape.SliceBytes(), shape.SliceBytes()));
    }
    const int width = shape.group_heads * head_size;
    const Tensor out = Take(DType::kBF16, batch.row_count, width);
    AttentionLayer layer = {.heads = 1};
    if (sink_logits) layer.sink_logits = Take(DType::kF32, 1, shape.group_heads).Row<float>(0);
    kv->Prepare(batch);
    kv->Write(batch, layer, UploadQkv(batch.row_count, width, head_size));
    kv->Attend(batch, layer, out);
    Download(
        out,
        results[Cat("attention with heads of ", head_size, sink_logits ? " and sink logits" : "")]);
    return device_->Wait();
  }

  CudaDevice* device_;
  CudaMatmul matmul_;
  PersistentMatmul persistent_;
  std::vector<BF16> weights_ = RandomNumbers(kWeights, 0.03F);
  // So large that attention's running maximum moves.
  std::vector<BF16> numbers_ = RandomNumbers(kNumbers, 4);
  Buffer memory_;
  size_t taken_ = 0;  // Bytes of it.
};

class HangWarning final : public CudaDevice::Watch {
 public:
  HangWarning(CudaDevice& device, absl::Duration patience) : device_(device), patience_(patience) {
    device_.set_watch(this);
  }
  ~HangWarning() { device_.set_watch(nullptr); }

  void BeforeMark() override {}
  absl::Status KeepWaiting(absl::Duration waited) override {
    if (waited >= patience_ && !std::exchange(warned_, true)) {
      Log(Severity::kWarning,
          "the check of Hopper's kernels has not ended; if it hangs, use --cuda-kernels portable",
          {{"gpu", device_.ordinal()}});
    }
    return absl::OkStatus();
  }

 private:
  CudaDevice& device_;
  const absl::Duration patience_;
  bool warned_ = false;
};

absl::Status Compare(const Results& hopper, const Results& portable) {
  std::vector<std::string> differing;
  for (const auto& [name, bytes] : portable) {
    if (hopper.at(name) != bytes) differing.push_back(name);
  }
  if (differing.empty()) return absl::OkStatus();
  return absl::InternalError(Cat("other bits in ", absl::StrJoin(differing, ", ")));
}

}  // namespace

absl::Status UseHopperKernelsIfTheyPass(CudaDevice& device, absl::Duration patience) {
  ASSIGN_OR_RETURN(Cases cases, Cases::Create(device));
  const HangWarning watch(device, patience);
  // First, so that no scratch memory holds the right answers yet.
  const absl::StatusOr<Results> hopper = cases.Run(/*hopper=*/true);
  device.ForgetFailure();
  const absl::StatusOr<Results> portable = cases.Run(/*hopper=*/false);
  if (!portable.ok()) {
    return Annotate(hopper.ok() ? portable.status() : hopper.status(),
                    "checking Hopper's kernels, which --cuda-kernels portable does without");
  }
  const absl::Status verdict = hopper.ok() ? Compare(*hopper, *portable) : hopper.status();
  device.set_hopper(verdict.ok());
  if (!verdict.ok()) {
    Log(Severity::kWarning, "Hopper's kernels failed their check; using the slower portable ones",
        {{"gpu", device.ordinal()}, {"error", verdict}});
  }
  return absl::OkStatus();
}

}  // namespace longleaf
