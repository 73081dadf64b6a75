#include "tests/kernels/backends.h"

#include <cstdlib>
#include <cstring>
#include <iostream>

#include "base/check.h"
#include "kernels/numbers.h"

namespace longleaf {

std::vector<BackendCase> AllCases() {
  std::vector<BackendCase> cases = CpuCases();
  for (BackendCase& cuda : CudaCases()) cases.push_back(std::move(cuda));
  return cases;
}

void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::abort();
}

float RoundTo(DType type, float value) {
  return type == DType::kF32 ? value : static_cast<float>(BF16(value));
}

std::vector<float> RandomNumbers(std::mt19937& random, size_t count, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> numbers(count);
  for (float& number : numbers) number = RoundTo(DType::kBF16, normal(random));
  return numbers;
}

Tensor HostTensor(std::vector<float>& numbers, int rows, int columns) {
  return {reinterpret_cast<std::byte*>(numbers.data()), DType::kF32, rows, columns, columns};
}

bool SameBits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0);
}

Bench::Bench(std::unique_ptr<Backend> backend, const WorkLimits& limits, const GroupOptions& group)
    : backend_(std::move(backend)) {
  Must(backend_->Reserve(limits));
  Regroup(group);
}

void Bench::Regroup(const GroupOptions& options) {
  group_.reset();
  group_ = Must(backend_->Connect(options));
}

void Bench::Finish() { EXPECT_EQ(backend_->Finish(*group_), absl::OkStatus()); }

std::byte* Bench::NewBytes(size_t bytes) {
  buffers_.push_back(Must(backend_->Allocate(static_cast<int64_t>(bytes))));
  const std::vector<uint8_t> poison(bytes, 0xFF);
  if (bytes > 0) backend_->Upload(buffers_.back().get(), poison.data(), bytes);
  return buffers_.back().get();
}

Tensor Bench::NewTensor(DType type, int rows, int columns, const std::vector<float>& numbers) {
  const int unit = 16 / SizeOf(type);
  const int64_t stride = RoundUp(columns, unit) + unit;
  const Tensor tensor{NewBytes(rows * stride * SizeOf(type)), type, rows, columns, stride};
  if (!numbers.empty()) Write(tensor, numbers);
  return tensor;
}

void Bench::Write(Tensor tensor, const std::vector<float>& numbers) {
  const size_t columns = tensor.columns;
  LONGLEAF_CHECK(numbers.size() == tensor.rows * columns);
  std::vector<std::byte> row(columns * SizeOf(tensor.type));
  for (int r = 0; r < tensor.rows && columns > 0; ++r) {
    Convert(&numbers[r * columns], DType::kF32, row.data(), tensor.type, tensor.columns);
    backend_->Upload(tensor.Row(r), row.data(), row.size());
  }
}

std::vector<float> Bench::Read(Tensor tensor) {
  const size_t columns = tensor.columns;
  std::vector<float> numbers(tensor.rows * columns);
  if (numbers.empty()) return numbers;
  std::vector<std::byte> bytes =
      ReadArray(tensor.data, ((tensor.rows - 1) * tensor.stride + columns) * SizeOf(tensor.type));
  tensor.data = bytes.data();
  for (int r = 0; r < tensor.rows; ++r) {
    Convert(tensor.Row(r), tensor.type, &numbers[r * columns], DType::kF32, tensor.columns);
  }
  return numbers;
}

void BackendTest::SetUp() {
  if (GetParam().emulate) emulation_ = GetParam().emulate();
  absl::StatusOr<std::unique_ptr<Backend>> backend = GetParam().create(GetParam().options);
  ASSERT_TRUE(backend.ok()) << backend.status();
  bench_ = std::make_unique<Bench>(*std::move(backend));
}

}  // namespace longleaf
