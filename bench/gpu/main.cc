// Times each CUDA kernel in Llama 3.1 8B's shapes, beside the card's measured limits.
#include <fstream>
#include <iostream>

#include "base/status.h"
#include "bench/gpu/attention.h"
#include "kernels/cuda/cuda_backend.h"

namespace longleaf {
namespace {

constexpr const char* kUsage = R"(usage: gpu_kernel_bench [--miniature] [--cases FILE]
       gpu_kernel_bench --count-gpus
  --miniature   Tiny sizes, for the emulator. The times mean nothing
  --cases FILE  Also list the dense attention cases there, for torch_attention.py
)";

constexpr Sizes kMiniature = {.width = 64,
                              .mlp_width = 64,
                              .kv_heads = 1,
                              .group_heads = 2,
                              .head_size = 64,
                              .vocabulary = 256,
                              .retrieval = {.block = 32, .window = 64, .sinks = 32, .retrieve = 2},
                              .batch = 2,
                              .step_rows = 72,
                              .context = 256,
                              .long_context = 1024,
                              .peak_side = 64,
                              .cold_bytes = 16 << 10,
                              .seconds = 0};

WorkLimits LimitsFor(const Sizes& sizes) {
  return {sizes.step_rows, sizes.batch, std::max(sizes.mlp_width, sizes.qkv_width()),
          sizes.vocabulary};
}

struct Product {
  const char* name;
  int outputs;
  int inputs;
  bool gated = false;
  bool prefills = true;
};

void TimeProducts(const Sizes& sizes, const Report& report, bool exact) {
  report.Heading(exact ? "Products with --exact" : "Products by cuBLASLt");
  for (const Product& product : {Product{"qkv", sizes.qkv_width(), sizes.width},
                                 {"attention output", sizes.width, sizes.attended_width()},
                                 {"gate and up", sizes.mlp_width, sizes.width, true},
                                 {"down", sizes.width, sizes.mlp_width},
                                 {"logits", sizes.vocabulary, sizes.width, false, false}}) {
    Rig rig(sizes, exact, LimitsFor(sizes));
    const int64_t count = int64_t{product.gated ? 2 : 1} * product.outputs * product.inputs;
    std::vector<Matrix> copies(sizes.Copies(2 * count));
    for (Matrix& copy : copies)
      copy = rig.NewMatrix(product.outputs, product.inputs, product.gated);
    std::vector<int> row_counts = {1, sizes.batch};
    if (product.prefills) row_counts.push_back(sizes.step_rows);

    for (const int rows : row_counts) {
      const Tensor x = rig.NewTensor(DType::kBF16, rows, product.inputs);
      const Tensor out =
          rig.NewTensor(product.gated ? DType::kBF16 : DType::kF32, rows, product.outputs);
      const double seconds = rig.Time(static_cast<int>(copies.size()), [&](int copy) {
        rig.backend().Multiply(x, copies[copy], out);
      });
      report.Add(Cat(product.name, ", rows: ", rows), seconds, {2.0 * count, 2.0 * count * rows});
    }
  }
}

void TimeRowOps(const Sizes& sizes, const Report& report) {
  report.Heading("Row ops");
  Rig rig(sizes, /*exact=*/true, LimitsFor(sizes));
  Backend& backend = rig.backend();
  const Matrix table = rig.NewMatrix(sizes.step_rows, sizes.width, /*gated=*/false);
  const float* gain = rig.NewArray(std::vector(sizes.width, 1.0F));
  for (const int rows : {1, sizes.step_rows}) {
    std::vector<Row> tokens(rows);
    std::vector<int32_t> order(rows);
    for (int i = 0; i < rows; ++i) tokens[i].token = order[i] = rows - 1 - i;
    const Row* embedded = rig.NewArray(tokens);
    const int32_t* picks = rig.NewArray(order);
    const Tensor residual = rig.NewTensor(DType::kF32, rows, sizes.width);
    const Tensor delta = rig.NewTensor(DType::kF32, rows, sizes.width);
    const Tensor x = rig.NewTensor(DType::kBF16, rows, sizes.width);
    const Tensor picked = rig.NewTensor(DType::kBF16, rows, sizes.width);
    const auto time = [&](const char* name, double bytes_each, absl::FunctionRef<void()> op) {
      report.Add(Cat(name, ", rows: ", rows), rig.Time(1, [&](int /*copy*/) { op(); }),
                 {bytes_each * rows * sizes.width});
    };
    time("embed", 6, [&] { backend.Embed(embedded, table, 0, residual); });
    time("add and normalise", 14, [&] { backend.AddAndNorm(residual, delta, gain, 1e-5F, x); });
    time("pick rows", 4, [&] { backend.PickRows(x, picks, picked); });
  }
}

void TimeSampling(const Sizes& sizes, const Report& report) {
  report.Heading("Sampling, from flat logits");
  Rig rig(sizes, /*exact=*/true, LimitsFor(sizes));
  const std::pair<const char*, SampleRow> requests[] = {
      {"greedy", {.draws = 1}},
      {"greedy with 5 log-probabilities", {.draws = 1, .top_logprobs = 5}},
      {"top-k 40", {.temperature = 0.7F, .top_k = 40, .draws = 1}},
      {"top-p 0.9", {.temperature = 0.7F, .top_p = 0.9F, .draws = 1}}};
  for (const int rows : {1, sizes.batch}) {
    const Tensor logits = rig.NewTensor(DType::kF32, rows, sizes.vocabulary);
    for (const auto& [name, request] : requests) {
      const SampleBatch batch{.rows = rig.NewArray(std::vector(rows, request)),
                              .results = rig.NewArray(std::vector<Sampled>(rows))};
      report.Add(Cat(name, ", rows: ", rows),
                 rig.Time(1, [&](int /*copy*/) { rig.backend().Sample(logits, batch); }),
                 {4.0 * rows * sizes.vocabulary});
    }
  }
}

int Main(const std::vector<std::string>& arguments) {
  constexpr int kSkipped = 77;
  Sizes sizes;
  bool only_count = false;
  std::ofstream cases;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == "--miniature") {
      sizes = kMiniature;
    } else if (arguments[i] == "--count-gpus") {
      only_count = true;
    } else if (arguments[i] == "--cases" && i + 1 < arguments.size()) {
      cases.open(arguments[++i]);
      if (!cases) Must(InvalidArgument("cannot write ", arguments[i]));
    } else {
      std::cerr << kUsage;
      return 2;
    }
  }
  const absl::StatusOr<int> gpus = CountCudaDevices();
  if (!gpus.ok()) {
    std::cout << "DID NOT RUN: " << gpus.status().message() << '\n';
    return kSkipped;
  }
  if (only_count) {
    std::cout << *gpus << '\n';
    return 0;
  }
  const Report report(sizes);
  TimeAttention(sizes, report, cases);
  for (const bool exact : {false, true}) TimeProducts(sizes, report, exact);
  TimeRowOps(sizes, report);
  TimeSampling(sizes, report);
  return 0;
}

}  // namespace
}  // namespace longleaf

int main(int argc, char** argv) { return longleaf::Main({argv + 1, argv + argc}); }
