// Times each CUDA kernel in real models' shapes, beside the card's measured limits.
#include <fstream>
#include <iostream>
#include <set>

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
                              .routing = {.routed = 4, .active = 2},
                              .routed_width = 32,
                              .expert_width = 128,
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

// Of one expert.
int64_t CountWeights(const MatrixShape& shape) {
  return int64_t{shape.gating ? 2 : 1} * shape.outputs * shape.inputs;
}

int64_t WeightBytes(const MatrixShape& shape) { return CountWeights(shape) * (shape.int8 ? 1 : 2); }

Work WorkOf(const MatrixShape& shape, int rows, int experts = 1) {
  return {static_cast<double>(WeightBytes(shape) * experts),
          static_cast<double>(2 * CountWeights(shape) * rows)};
}

Tensor NewOutput(Rig& rig, const MatrixShape& shape, int rows) {
  return rig.NewTensor(shape.gating ? DType::kBF16 : DType::kF32, rows, shape.outputs);
}

struct Product {
  const char* name;
  MatrixShape shape;
  bool prefills = true;
};

void TimeProducts(const Sizes& sizes, const Report& report, const char* title, bool exact,
                  bool int8) {
  report.Heading(title);
  for (Product product : {Product{"qkv", {sizes.qkv_width(), sizes.width}},
                          {"attention output", {sizes.width, sizes.attended_width()}},
                          {"gate and up", {sizes.mlp_width, sizes.width, 1, Gating()}},
                          {"down", {sizes.width, sizes.mlp_width}},
                          {"logits", {sizes.vocabulary, sizes.width}, false}}) {
    MatrixShape& shape = product.shape;
    shape.int8 = int8;
    Rig rig(sizes, exact, LimitsFor(sizes));
    std::vector<Matrix> copies(sizes.Copies(WeightBytes(shape)));
    for (Matrix& copy : copies) copy = rig.NewMatrix(shape);
    std::vector<int> row_counts = {1, sizes.batch};
    if (product.prefills) row_counts.push_back(sizes.step_rows);

    for (const int rows : row_counts) {
      const Tensor x = rig.NewTensor(DType::kBF16, rows, shape.inputs);
      const Tensor out = NewOutput(rig, shape, rows);
      const double seconds = rig.Time(static_cast<int>(copies.size()), [&](int copy) {
        rig.backend().Multiply(x, copies[copy], out);
      });
      report.Add(Cat(product.name, ", rows: ", rows), seconds, WorkOf(shape, rows));
    }
  }
}

// Copies differ in their routes. The experts that few rows choose may still fit in the card's
// cache.
void TimeExperts(const Sizes& sizes, const Report& report, int ranks, bool int8) {
  report.Heading(Cat(int8 ? "Int8 experts" : "Experts", ", one rank's share of ", ranks));
  Rig rig(sizes, /*exact=*/true, LimitsFor(sizes));
  Backend& backend = rig.backend();
  const Routing& routing = sizes.routing;
  const int width = sizes.routed_width;
  const int share = sizes.expert_width / ranks;
  const Matrix gate_and_up = rig.NewMatrix({share, width, routing.experts(), Gating(), int8});
  const Matrix down = rig.NewMatrix({width, share, routing.experts(), std::nullopt, int8});
  for (const int rows : {1, sizes.batch, sizes.step_rows}) {
    const int choices = rows * routing.choices();
    const int copies = sizes.Copies(choices * WeightBytes(down));
    const Row* step = rig.NewArray(std::vector<Row>(rows, {.segment = 0}));
    const Tensor logits = rig.NewTensor(DType::kF32, copies * rows, routing.routed);
    const std::vector<int32_t> zeros(std::max(choices, routing.experts() + 1));
    std::vector<Routes> routes(copies);
    for (Routes& copy : routes) {
      copy = {routing.choices(), rig.NewArray(zeros), rig.NewArray(std::vector<float>(choices)),
              rig.NewArray(zeros), rig.NewArray(zeros)};
    }
    const auto time = [&](const char* name, const Work& work, absl::FunctionRef<void(int)> op) {
      report.Add(Cat(name, ", rows: ", rows), rig.Time(copies, op), work);
    };
    time("route", {4.0 * rows * routing.routed}, [&](int copy) {
      const Tensor own = logits.Rows({copy * rows, (copy + 1) * rows});
      backend.Route(step, own, routing, nullptr, routes[copy]);
    });

    const std::vector<int32_t> chosen = rig.Read(routes[0].experts, choices);
    const int experts = static_cast<int>(std::set(chosen.begin(), chosen.end()).size());
    const Tensor x = rig.NewTensor(DType::kBF16, rows, width);
    const Tensor hidden = NewOutput(rig, gate_and_up, choices);
    const Tensor parts = NewOutput(rig, down, choices);
    const Tensor out = NewOutput(rig, down, rows);
    time("gate and up", WorkOf(gate_and_up, choices, experts),
         [&](int copy) { backend.MultiplyRouted(x, gate_and_up, routes[copy], hidden); });
    time("down", WorkOf(down, choices, experts),
         [&](int copy) { backend.MultiplyRouted(hidden, down, routes[copy], parts); });
    time("sum", {4.0 * (choices + rows) * width},
         [&](int copy) { backend.SumRouted(parts, routes[copy], out); });
  }
}

void TimeRowOps(const Sizes& sizes, const Report& report) {
  report.Heading("Row ops");
  Rig rig(sizes, /*exact=*/true, LimitsFor(sizes));
  Backend& backend = rig.backend();
  const Matrix table = rig.NewMatrix({sizes.step_rows, sizes.width});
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
  TimeProducts(sizes, report, "Products without --exact", /*exact=*/false, /*int8=*/false);
  TimeProducts(sizes, report, "Products with --exact", /*exact=*/true, /*int8=*/false);
  TimeProducts(sizes, report, "Products with int8 weights", /*exact=*/true, /*int8=*/true);
  for (const bool int8 : {false, true}) {
    for (const int ranks : {1, 8}) TimeExperts(sizes, report, ranks, int8);
  }
  TimeRowOps(sizes, report);
  TimeSampling(sizes, report);
  return 0;
}

}  // namespace
}  // namespace longleaf

int main(int argc, char** argv) { return longleaf::Main({argv + 1, argv + argc}); }
