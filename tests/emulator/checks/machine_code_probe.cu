// One kernel that uses every wrapper, written with ours, with CuTe's, and with two planted bugs.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/cuda/ptx.cuh"

namespace longleaf {
namespace {

using Chunk = cute::uint128_t;

enum class Variant { kOurs, kCute, kSwappedOperands, kDroppedTranspose };

template <Variant kVariant>
__device__ __forceinline__ void Probe(const Chunk* in, float4* out, bool valid) {
  Chunk* rows = Smem<Chunk[128]>() + threadIdx.x;
  uint32_t a[4], b[2], at[4], bt[2];
  float c[4] = {};
  if constexpr (kVariant == Variant::kCute) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Chunk>::copy(in[threadIdx.x], rows[0], valid);
    cute::cp_async_fence();
    cute::cp_async_wait<1>();
    cute::SM75_U32x4_LDSM_N::copy(rows[0], a[0], a[1], a[2], a[3]);
    cute::SM75_U32x2_LDSM_N::copy(rows[32], b[0], b[1]);
    cute::SM75_U16x8_LDSM_T::copy(rows[64], at[0], at[1], at[2], at[3]);
    cute::SM75_U16x4_LDSM_T::copy(rows[96], bt[0], bt[1]);
    using Mma = cute::SM80_16x8x16_F32BF16BF16F32_TN;
    Mma::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
    Mma::fma(c[0], c[1], c[2], c[3], at[0], at[1], at[2], at[3], bt[0], bt[1], c[0], c[1], c[2],
             c[3]);
  } else {
    CopyAsync16(rows, in + threadIdx.x, valid);
    CommitCopies();
    WaitCopies<1>();
    LoadMatrices(a, rows);
    LoadMatrices(b, rows + 32);
    LoadMatricesTransposed(at, rows + 64);
    if (kVariant == Variant::kDroppedTranspose) {
      LoadMatrices(bt, rows + 96);
    } else {
      LoadMatricesTransposed(bt, rows + 96);
    }
    constexpr int kFirst = kVariant == Variant::kSwappedOperands ? 1 : 0;
    MmaBf16(c, a, b[kFirst], b[1 - kFirst]);
    MmaBf16(c, at, bt[0], bt[1]);
  }
  out[threadIdx.x] = {c[0], c[1], c[2], c[3]};
}

}  // namespace

#define PROBE(name)                                                           \
  extern "C" __global__ void name(const Chunk* in, float4* out, bool valid) { \
    Probe<Variant::k##name>(in, out, valid);                                  \
  }

PROBE(Ours)
PROBE(Cute)
PROBE(SwappedOperands)
PROBE(DroppedTranspose)

}  // namespace longleaf
