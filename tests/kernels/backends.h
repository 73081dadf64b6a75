// The fixture that runs one suite of ops on every back end.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace longleaf {

struct BackendCase {
  std::string name;
  absl::StatusOr<std::unique_ptr<Backend>> (*create)(const BackendOptions&);
  BackendOptions options;
  // For an emulated back end: sets the emulator up, for as long as the result lives.
  std::function<std::shared_ptr<void>()> emulate;
};

inline void PrintTo(const BackendCase& backend, std::ostream* out) { *out << backend.name; }

// Each binary defines these for what it links: the CPU and the emulator, or a real GPU.
std::vector<BackendCase> CpuCases();
std::vector<BackendCase> CudaCases();
std::vector<BackendCase> AllCases();

#define INSTANTIATE_FOR_BACKENDS(Suite)                                 \
  INSTANTIATE_TEST_SUITE_P(Ops, Suite, ::testing::ValuesIn(AllCases()), \
                           ::testing::PrintToStringParamName())

// Stops the process with the error, if there is one.
void Must(const absl::Status& status);
template <class T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// The nearest number that `type` holds.
float RoundTo(DType type, float value);
// Normally distributed, and exact in bf16.
std::vector<float> RandomNumbers(std::mt19937& random, size_t count, float deviation = 1);
// Views float32 numbers on the host, as a checkpoint would.
Tensor HostTensor(std::vector<float>& numbers, int rows, int columns);
bool SameBits(const std::vector<float>& a, const std::vector<float>& b);

// A back end in a group, and the memory that a test has taken from it.
class Bench {
 public:
  static constexpr WorkLimits kLimits = {
      .rows = 512, .logit_rows = 512, .width = 1024, .vocabulary = 1024};

  explicit Bench(std::unique_ptr<Backend> backend, const WorkLimits& limits = kLimits,
                 const GroupOptions& group = {});

  Backend& backend() { return *backend_; }
  Collective& group() { return *group_; }
  void Regroup(const GroupOptions& options);
  // Expects success.
  void Finish();

  // Device memory that lives as long as the bench, filled with 0xFF: NaN, or -1.
  std::byte* NewBytes(size_t bytes);
  // Rows are further apart than they are long. `numbers` is empty, or dense and row-major.
  Tensor NewTensor(DType type, int rows, int columns, const std::vector<float>& numbers = {});
  template <class T>
  T* NewArray(const std::vector<T>& values) {
    std::byte* memory = NewBytes(values.size() * sizeof(T));
    backend_->Upload(memory, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(memory);
  }
  void Write(Tensor tensor, const std::vector<float>& numbers);

  // These finish the queue.
  std::vector<float> Read(Tensor tensor);
  template <class T>
  std::vector<T> ReadArray(const T* from, size_t count) {
    std::vector<T> values(count);
    backend_->Download(values.data(), from, count * sizeof(T));
    Finish();
    return values;
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Collective> group_;
  std::vector<Buffer> buffers_;
};

class BackendTest : public testing::TestWithParam<BackendCase> {
 protected:
  void SetUp() override;

  Bench& bench() { return *bench_; }
  Backend& backend() { return bench_->backend(); }
  static DType type() { return GetParam().options.type; }

  std::mt19937 random_{1};

 private:
  std::shared_ptr<void> emulation_;
  std::unique_ptr<Bench> bench_;
};

}  // namespace longleaf
