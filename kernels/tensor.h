// Views of numbers. Nothing here owns memory.
#pragma once

#include <cstddef>
#include <cstdint>

// Marks the few functions that host code and CUDA kernels share.
#ifdef __CUDACC__
#define LONGLEAF_SHARED __host__ __device__
#else
#define LONGLEAF_SHARED
#endif

namespace longleaf {

// kF16 appears only in checkpoints and in their scales.
enum class DType : uint8_t { kF32, kBF16, kF16 };

LONGLEAF_SHARED constexpr int SizeOf(DType type) { return type == DType::kF32 ? 4 : 2; }

template <class T>
LONGLEAF_SHARED constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
LONGLEAF_SHARED constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

struct Range {
  int begin = 0;
  int end = 0;

  LONGLEAF_SHARED int size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Part `part` of `parts` nearly equal ones.
inline Range Share(int count, int part, int parts) {
  return {static_cast<int>(int64_t{count} * part / parts),
          static_cast<int>(int64_t{count} * (part + 1) / parts)};
}

// A row-major matrix. Activations live in device memory and their rows start at multiples of 16
// bytes; a checkpoint's weights live in host memory, with no alignment at all.
struct Tensor {
  std::byte* data = nullptr;
  DType type = DType::kF32;
  int rows = 0;
  int columns = 0;
  int64_t stride = 0;  // In elements.

  template <class T = std::byte>
  LONGLEAF_SHARED T* Row(int64_t row) const {
    return reinterpret_cast<T*>(data + row * stride * SizeOf(type));
  }
  Tensor Rows(Range range) const { return {Row(range.begin), type, range.size(), columns, stride}; }
  Tensor Columns(Range range) const {
    return {data + int64_t{range.begin} * SizeOf(type), type, rows, range.size(), stride};
  }
};

// A float32 matrix that is the sum, in order, of `parts` matrices of its shape. A matmul that
// splits its inputs between thread blocks leaves the sum to the kernel that reads it next.
struct PartialSums : Tensor {
  PartialSums() = default;
  PartialSums(Tensor first, int parts = 1, int64_t part_stride = 0)  // NOLINT(*-explicit-*)
      : Tensor(first), parts(parts), part_stride(part_stride) {}

  int parts = 1;
  int64_t part_stride = 0;  // In elements.
};

}  // namespace longleaf
