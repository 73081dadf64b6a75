// CuTe's traits are NVIDIA's own statement of which lane holds which element.
#include <numeric>
#include <random>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/tensor_map.h"
#include "tests/emulator/checks/hopper_kernels.h"
#include "tests/emulator/checks/support.h"

// So that CuTe's descriptors hold the emulator's shared addresses.
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
#define __cvta_generic_to_shared longleaf::SmemAddress
#include <cute/tensor.hpp>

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

__global__ void CountMisstored(int* misplaced) {
  using Traits = cute::Copy_Traits<cute::SM90_U32x4_STSM_N>;
  const int lane = static_cast<int>(threadIdx.x);
  uint32_t* row = Smem<uint32_t[32][4]>()[31 - lane];
  uint32_t r[4];
  for (int i = 0; i < 4; ++i) r[i] = Traits::SrcLayout()(lane, 32 * i);
  StoreMatrices(row, r);
  for (int i = 0; i < 4; ++i) {
    if (std::cmp_not_equal(row[i], Traits::DstLayout()(lane, 32 * i))) atomicAdd(misplaced, 1);
  }
}

TEST(CuteOracle, StmatrixLayout) { EXPECT_EQ(Misplaced(CountMisstored), 0); }

template <int kRowBytes, class CuteSwizzle>
void ExpectSwizzle() {
  constexpr int kWords = 256;
  constexpr int kRowWords = kRowBytes / 4;
  std::vector<int> words(kWords);
  std::iota(words.begin(), words.end(), 0);
  const DeviceArray tensor(words), loaded(words);
  const CUtensorMap map = *EncodeTensorMap(
      tensor.data(), CU_TENSOR_MAP_DATA_TYPE_INT32,
      {{kRowWords, kRowWords}, {kWords / kRowWords, kWords / kRowWords, kRowBytes}}, kRowBytes);
  EXPECT_CUDA(LoadAndStoreBox(map, 0, 0, kWords, loaded.data()));
  const std::vector<int> shared = loaded.Read(), stored = tensor.Read();
  for (int i = 0; i < kWords; ++i) {
    EXPECT_EQ(Swizzle<kRowBytes>(4 * i), CuteSwizzle()(4 * i));
    EXPECT_EQ(shared[CuteSwizzle()(4 * i) / 4], i);
    EXPECT_EQ(stored[i], i + 100);
  }
}

namespace gmma = cute::GMMA;
using Bf16 = cute::bfloat16_t;

TEST(CuteOracle, TmaSwizzles) {
  ExpectSwizzle<32, cute::get_swizzle_t<gmma::Layout_K_SW32_Atom_Bits>>();
  ExpectSwizzle<64, cute::get_swizzle_t<gmma::Layout_K_SW64_Atom_Bits>>();
  ExpectSwizzle<128, cute::get_swizzle_t<gmma::Layout_K_SW128_Atom_Bits>>();
}

constexpr int kM = 64, kN = 128, kK = 64;

// CuTe lays out both operands, and describes each 16 of their depth. Here a is [m][k], b is [n][k],
// and c is [n][m].
template <gmma::Major kMajorB, bool kFromRegisters>
__global__ void WgmmaAsCuteSays(const float* a, const float* b, float* c) {
  using cute::Int;
  constexpr bool kTransposed = kMajorB == gmma::Major::MN;
  using AtomB = std::conditional_t<kTransposed, gmma::Layout_MN_SW128_Atom<Bf16>,
                                   gmma::Layout_K_SW128_Atom<Bf16>>;
  Bf16* smem = Smem<Bf16[(kM + kN) * kK]>();
  const auto tile_a = cute::make_tensor(
      cute::make_smem_ptr(smem),
      cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Bf16>(), cute::Shape<Int<kM>, Int<kK>>()));
  const auto tile_b = cute::make_tensor(
      cute::make_smem_ptr(smem + kM * kK),
      cute::tile_to_shape(AtomB(), cute::Shape<Int<kN>, Int<kK>>(), cute::LayoutRight()));
  const int thread = static_cast<int>(threadIdx.x);
  for (int k = 0; k < kK; ++k) {
    if (thread < kM) tile_a(thread, k) = Bf16(a[thread * kK + k]);
    tile_b(thread, k) = Bf16(b[thread * kK + k]);
  }
  FenceProxyAsync();
  __syncthreads();
  float sums[kN / 2];
  WgmmaFence();
  for (int step = 0; step < kK / 16; ++step) {
    const uint64_t from_a = gmma::make_gmma_desc<gmma::Major::K>(
        cute::local_tile(tile_a, cute::Shape<Int<kM>, Int<16>>(), cute::make_coord(0, step)));
    const uint64_t from_b = gmma::make_gmma_desc<kMajorB>(
        cute::local_tile(tile_b, cute::Shape<Int<kN>, Int<16>>(), cute::make_coord(0, step)));
    EXPECT_EQ(from_a, MatrixDescriptor(smem) + 2 * step);
    EXPECT_EQ(from_b, kTransposed ? MatrixDescriptor(smem + kM * kK, kK * 128) + 128 * step
                                  : MatrixDescriptor(smem + kM * kK) + 2 * step);
    uint32_t fragment[4];
    for (int i = 0; i < 4; ++i) {
      const auto value = [&](int index) {
        const int at = gmma::ALayout_64x16()(thread, index);
        return a[at % kM * kK + 16 * step + at / kM];
      };
      fragment[i] = Pack(value(2 * i), value(2 * i + 1));
    }
    kFromRegisters ? Wgmma<kTransposed>(sums, fragment, from_b, step > 0)
                   : Wgmma<kTransposed>(sums, from_a, from_b, step > 0);
  }
  WgmmaCommit();
  WgmmaWait<0>();
  for (int i = 0; i < kN / 2; ++i) c[gmma::CLayout_64x128()(thread, i)] = sums[i];
}

TEST(CuteOracle, WgmmaLayoutsAndDescriptors) {
  std::mt19937 random(1);
  std::vector<float> a(kM * kK), b(kN * kK), c(kM * kN);
  for (auto* matrix : {&a, &b}) {
    for (float& value : *matrix) value = static_cast<float>(random() % 201) - 100;
  }
  for (int i = 0; i < kM * kN; ++i) {
    for (int k = 0; k < kK; ++k) c[i] += a[i % kM * kK + k] * b[i / kM * kK + k];
  }
  const DeviceArray device_a(a), device_b(b);
  for (const auto kernel :
       {WgmmaAsCuteSays<gmma::Major::K, false>, WgmmaAsCuteSays<gmma::Major::K, true>,
        WgmmaAsCuteSays<gmma::Major::MN, false>, WgmmaAsCuteSays<gmma::Major::MN, true>}) {
    const DeviceArray<float> device_c(c.size());
    EXPECT_CUDA(Launch(kernel, {1, 128, sizeof(Bf16[(kM + kN) * kK])}, device_a.data(),
                       device_b.data(), device_c.data()));
    EXPECT_EQ(device_c.Read(), c);
  }
}

}  // namespace
}  // namespace longleaf::emulator
