// CuTe's traits are NVIDIA's own statement of which lane holds which element.
#include <cute/tensor.hpp>
#include <random>

#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/checks/support.h"

namespace longleaf::emulator {
namespace {

using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;

uint32_t Pack(float low, float high) {
  return __float_as_uint(low) >> 16 | (__float_as_uint(high) & 0xFFFF0000);
}

// CuTe indexes A as m + 16 k, B as n + 8 k, and C as m + 16 n.
__global__ void MultiplyAsCuteSays(const float* a, const float* b, float* c) {
  const int lane = static_cast<int>(threadIdx.x);
  const auto pair = [&](const float* matrix, auto layout, int i) {
    return Pack(matrix[layout(lane, 2 * i)], matrix[layout(lane, 2 * i + 1)]);
  };
  uint32_t a_fragment[4];
  float sums[4];
  for (int i = 0; i < 4; ++i) {
    a_fragment[i] = pair(a, Mma::ALayout(), i);
    sums[i] = c[Mma::CLayout()(lane, i)];
  }
  MmaBf16(sums, a_fragment, pair(b, Mma::BLayout(), 0), pair(b, Mma::BLayout(), 1));
  for (int i = 0; i < 4; ++i) c[Mma::CLayout()(lane, i)] = sums[i];
}

TEST(CuteOracle, MmaLayout) {
  std::mt19937 random(1);
  std::vector<float> a(16 * 16), b(8 * 16), c(16 * 8);
  for (auto* matrix : {&a, &b, &c}) {
    for (float& value : *matrix) value = static_cast<float>(random() % 201) - 100;
  }
  const DeviceArray device_a(a), device_b(b), device_c(c);
  EXPECT_CUDA(
      Launch(MultiplyAsCuteSays, {1, 32}, device_a.data(), device_b.data(), device_c.data()));
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < 8; ++n) {
      for (int k = 0; k < 16; ++k) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    }
  }
  EXPECT_EQ(device_c.Read(), c);
}

// Each element holds its own name in the traits, whose layouts count bits.
template <typename Operation, int kCount, bool kTransposed>
__global__ void CountMisplaced(int* misplaced) {
  using Traits = cute::Copy_Traits<Operation>;
  const int lane = static_cast<int>(threadIdx.x);
  uint16_t* row = Smem<uint16_t[32][8]>()[31 - lane];
  for (int i = 0; i < 8; ++i) row[i] = typename Traits::SrcLayout()(lane, 16 * i) / 16;
  __syncwarp();
  uint32_t r[kCount];
  kTransposed ? LoadMatricesTransposed(r, row) : LoadMatrices(r, row);
  for (int i = 0; i < 2 * kCount; ++i) {
    const int element = static_cast<uint16_t>(r[i / 2] >> i % 2 * 16);
    if (element != typename Traits::DstLayout()(lane, 16 * i) / 16) atomicAdd(misplaced, 1);
  }
}

int Misplaced(void (*kernel)(int*)) {
  const DeviceArray<int> count(1);
  EXPECT_CUDA(Launch(kernel, {1, 32, 512}, count.data()));
  return count.Read()[0];
}

TEST(CuteOracle, LdmatrixLayouts) {
  EXPECT_EQ(Misplaced(CountMisplaced<cute::SM75_U32x4_LDSM_N, 4, false>), 0);
  EXPECT_EQ(Misplaced(CountMisplaced<cute::SM75_U32x2_LDSM_N, 2, false>), 0);
  EXPECT_EQ(Misplaced(CountMisplaced<cute::SM75_U16x8_LDSM_T, 4, true>), 0);
  EXPECT_EQ(Misplaced(CountMisplaced<cute::SM75_U16x4_LDSM_T, 2, true>), 0);
  // A dropped transpose leaves only the diagonals in place.
  EXPECT_EQ(Misplaced(CountMisplaced<cute::SM75_U16x8_LDSM_T, 4, false>), 4 * 56);
}

}  // namespace
}  // namespace longleaf::emulator
