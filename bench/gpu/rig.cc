#include "bench/gpu/rig.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <random>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "bench/gpu/read_probe.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device.h"
#include "kernels/numbers.h"

namespace longleaf {
namespace {

constexpr int kMaxCopies = 16;
constexpr int kNoiseCount = 1 << 20;

// kNoiseCount numbers of that type.
std::byte* Noise(DType type) {
  static std::vector<float> wide;
  static std::vector<BF16> narrow;
  std::mt19937 random(1);
  for (std::normal_distribution<float> normal; wide.size() < kNoiseCount;) {
    narrow.emplace_back(wide.emplace_back(normal(random)));
  }
  return type == DType::kF32 ? reinterpret_cast<std::byte*>(wide.data())
                             : reinterpret_cast<std::byte*>(narrow.data());
}

// Doubles the calls until they take `least` seconds, so that the wait at their end hardly counts.
double SecondsEach(double least, absl::FunctionRef<void()> call,
                   absl::FunctionRef<absl::Status()> wait) {
  for (int i = 0; i < 2; ++i) call();  // One loads the kernels, and one captures them.
  Must(wait());
  for (int calls = 1;; calls *= 2) {
    const absl::Time start = absl::Now();
    for (int i = 0; i < calls; ++i) call();
    Must(wait());
    const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
    if (seconds >= least / 2) return seconds / calls;
  }
}

Work MeasureBandwidths(const Setup& setup) {
  const std::unique_ptr<CudaDevice> device = Must(CudaDevice::Open(0));
  std::cout << device->name() << ", sm_" << device->capability() << ", "
            << device->multiprocessors() << " multiprocessors\n";
  const auto rate = [&](int64_t bytes, absl::FunctionRef<cudaError_t()> queue) {
    return static_cast<double>(bytes) / SecondsEach(
                                            setup.seconds,
                                            [&] { device->Check(queue(), "measuring bandwidth"); },
                                            [&] { return device->Wait(); });
  };
  const int64_t bytes = 8 * setup.cold_bytes;
  const Buffer memory = Must(device->Allocate(bytes, "the probe"));
  const Buffer pinned = Must(device->AllocatePinned(setup.cold_bytes, "the probe"));
  cudaStream_t stream = device->stream();
  device->Check(cudaMemsetAsync(memory.get(), 1, bytes, stream), "filling the probe");
  const auto read = [&] {
    return ReadEverything(memory.get(), bytes, device->multiprocessors(), stream);
  };
  const auto upload = [&] {
    return cudaMemcpyAsync(memory.get(), pinned.get(), setup.cold_bytes, cudaMemcpyHostToDevice,
                           stream);
  };
  return {.bytes = rate(bytes, read), .link_bytes = rate(setup.cold_bytes, upload)};
}

double MeasurePeak(const Setup& setup) {
  const int side = setup.peak_side;
  Rig rig(setup, /*exact=*/false, {side, 1, side, 1});
  const Tensor x = rig.NewTensor(DType::kBF16, side, side);
  const Tensor out = rig.NewTensor(DType::kF32, side, side);
  const Matrix weights = rig.NewMatrix({side, side});
  return 2.0 * side * side * side /
         rig.TimeLaunches([&] { rig.backend().Multiply(x, weights, out); });
}

// Such as "2810.4  91%", or blanks.
std::string Rate(double amount, double seconds, double limit, double unit) {
  if (amount == 0) return std::string(14, ' ');
  return absl::StrFormat("%9.1f%4.0f%%", amount / seconds / unit, 100 * amount / seconds / limit);
}

}  // namespace

int Setup::Copies(int64_t bytes) const {
  return static_cast<int>(std::min<int64_t>(CeilDiv(cold_bytes, bytes), kMaxCopies));
}

void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status.message() << '\n';
  std::_Exit(EXIT_FAILURE);
}

Rig::Rig(const Setup& setup, bool exact, const WorkLimits& limits)
    : setup_(setup),
      backend_(Must(CreateCudaBackend({.exact = exact, .cuda_kernels = setup.kernels}))) {
  Must(backend_->Reserve(limits));
  group_ = Must(backend_->Connect({}));
}

std::byte* Rig::NewBytes(size_t bytes) {
  return buffers_.emplace_back(Must(backend_->Allocate(static_cast<int64_t>(bytes)))).get();
}

Tensor Rig::NewTensor(DType type, int rows, int columns) {
  const size_t bytes = static_cast<size_t>(rows) * columns * SizeOf(type);
  const size_t piece = size_t{kNoiseCount} * SizeOf(type);
  std::byte* data = NewBytes(bytes);
  for (size_t done = 0; done < bytes; done += piece) {
    backend_->Upload(data + done, Noise(type), std::min(piece, bytes - done));
  }
  return {data, type, rows, columns, columns};
}

Matrix Rig::NewMatrix(const MatrixShape& shape) {
  // Each row starts one number further into the noise, whose bytes also serve as codes.
  WeightTensor rows = Tensor{Noise(DType::kBF16), DType::kBF16, shape.outputs, shape.inputs, 1};
  const std::vector<float> scales(shape.inputs, 0.01F);
  const std::vector<uint8_t> zero_points(shape.inputs, 7);
  const bool int8 = shape.format.element == Element::kInt8;
  if (!int8) rows.format = shape.format;
  rows.scales = scales.data();
  rows.zero_points = zero_points.data();
  const std::vector parts(shape.gating ? 2 : 1, rows);
  return Must(
      backend_->LoadMatrix({std::vector(shape.experts, parts), /*bias=*/{}, shape.gating, int8}));
}

double Rig::Time(int copies, absl::FunctionRef<void(int copy)> op) {
  // A graph of one short kernel would time its own launch.
  const int calls = setup_.seconds > 0 ? RoundUp(kMaxCopies, copies) : copies;
  const uint64_t key = ++replays_;
  const auto all = [&] {
    for (int call = 0; call < calls; ++call) op(call % copies);
  };
  return TimeLaunches([&] { backend_->Replay(key, all); }) / calls;
}

double Rig::TimeLaunches(absl::FunctionRef<void()> op) {
  return SecondsEach(setup_.seconds, op, [&] { return backend_->Finish(*group_); });
}

Report::Report(const Setup& setup) : limits_(MeasureBandwidths(setup)) {
  limits_.flops = MeasurePeak(setup);
  std::cout << absl::StreamFormat(
      "Measured limits, of which the percentages below are: reading memory %.0f GB/s, cuBLASLt "
      "%.0f TFLOP/s, from the host %.1f GB/s\n",
      limits_.bytes / 1e9, limits_.flops / 1e12, limits_.link_bytes / 1e9);
}

void Report::RecordPortable(absl::FunctionRef<void()> pass) {
  recording_ = true;
  pass();
  recording_ = false;
}

void Report::Heading(const std::string& title) {
  heading_ = title;
  if (recording_) return;
  std::cout << absl::StreamFormat("\n%-58s%10s%13s%14s%14s%14s\n", title, "us", "portable us",
                                  "GB/s", "TFLOP/s", "host GB/s");
}

void Report::Add(const std::string& name, double seconds, const Work& work) {
  if (recording_) {
    portable_seconds_[{heading_, name}] = seconds;
    return;
  }
  const auto portable = portable_seconds_.find({heading_, name});
  std::string line = absl::StrFormat(
      "  %-56s%10.1f%13s%s%s%s", name, seconds * 1e6,
      portable == portable_seconds_.end() ? "" : absl::StrFormat("%.1f", portable->second * 1e6),
      Rate(work.bytes, seconds, limits_.bytes, 1e9), Rate(work.flops, seconds, limits_.flops, 1e12),
      Rate(work.link_bytes, seconds, limits_.link_bytes, 1e9));
  line.erase(line.find_last_not_of(' ') + 1);
  std::cout << line << '\n' << std::flush;
}

}  // namespace longleaf
