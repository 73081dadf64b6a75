// wgmma in bf16 and in bytes. Each warp computes its own 16 rows when it waits for them, with the
// arithmetic of the emulated mma.sync.
#include <algorithm>
#include <cstring>
#include <tuple>

#include "tests/emulator/barriers.h"
#include "tests/emulator/cluster.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/state.h"
#include "tests/emulator/tensor_core.h"

namespace longleaf::emulator {
namespace {

constexpr int kRows = 16;  // Of a warp.
constexpr int kDepth = 16;
constexpr int kMaxColumns = 256;
constexpr int kRowBytes = 128;

using Eight = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(16)));

// Vectors run down the rows, so that B needs no transposing.
struct {
  Words a[kDepth / 2][2];  // [pair of k][half of the rows]
  alignas(Eight) float b[kMaxColumns * kDepth];
  Eight sums[kMaxColumns][2];
} tiles;

// An operand in shared memory: rows of 128 swizzled bytes or of 16 plain ones, in groups of eight.
class SharedMatrix {
 public:
  explicit SharedMatrix(uint64_t descriptor, bool swizzled = true)
      : start_(Address(RunningBlock().smem) + Field(descriptor, 0) - kReservedSmem),
        panel_bytes_(Field(descriptor, 16)),
        group_bytes_(Field(descriptor, 32)),
        swizzled_(swizzled) {
    if (descriptor >> 46 != uint64_t{swizzled} << 16) {
      FailInKernel(swizzled
                       ? "a wgmma descriptor needs the swizzle of 128 bytes, and no base offset"
                       : "a wgmma descriptor for bytes needs no swizzle, and no base offset");
    }
  }

  const char* Chunk(int row, int chunk) const {
    const uintptr_t group = start_ + row / 8 * group_bytes_;
    if (!swizzled_) {
      return reinterpret_cast<const char*>(group + chunk * panel_bytes_ + row % 8 * kChunk);
    }
    const uintptr_t address =
        group + chunk / 8 * panel_bytes_ + row % 8 * kRowBytes + chunk % 8 * kChunk;
    return reinterpret_cast<const char*>(address ^ (address >> 3 & 0x70));
  }

  void CheckBounds(int rows, int chunks) const {
    CheckShared(Chunk(0, 0), kChunk, kChunk);
    CheckShared(Chunk(rows - 1, chunks - 1), kChunk, kChunk);
  }

 private:
  static uintptr_t Field(uint64_t descriptor, int bit) { return (descriptor >> bit & 0x3FFF) << 4; }

  uintptr_t start_;
  uintptr_t panel_bytes_;
  uintptr_t group_bytes_;
  bool swizzled_;
};

[[gnu::always_inline]] inline void Widen(const char* chunk, float* to) {
  Halves halves;
  std::memcpy(&halves, chunk, sizeof halves);
  const Words words = __builtin_convertvector(halves, Words) << 16;
  std::memcpy(to, &words, sizeof words);
}

// B[k][column] is at b[k * kKStride + column * kColumnStride]. `flip` reorders the pairs of k.
template <int kKStride, int kColumnStride>
[[gnu::always_inline]] inline void Accumulate(int columns, int flip) {
  constexpr int kTogether = 4;
  for (int first = 0; first < columns; first += kTogether) {
    Eight sums[2 * kTogether];
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kTogether; ++i) sums[i] = tiles.sums[first + i / 2][i % 2];
    for (int step = 0; step < kDepth / 2; ++step) {
      const int pair = step ^ flip;
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kTogether; ++i) {
        const Words a = tiles.a[pair][i % 2];
        const float* b = tiles.b + 2 * pair * kKStride + (first + i / 2) * kColumnStride;
        sums[i] += reinterpret_cast<Eight>(a << 16) * b[0] +
                   reinterpret_cast<Eight>(a & 0xFFFF0000) * b[kKStride];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kTogether; ++i) tiles.sums[first + i / 2][i % 2] = sums[i];
  }
}

__attribute__((target_clones("avx2", "default"))) void MultiplyByB(const WgmmaOperands& operands) {
  const SharedMatrix b(operands.b);
  const int columns = operands.columns;
  const int flip = Global().settings.faulty_wgmma ? 1 : 0;
  if (operands.b_transposed) {
    b.CheckBounds(kDepth, columns / 8);
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < columns; n += 8) Widen(b.Chunk(k, n / 8), tiles.b + k * kMaxColumns + n);
    }
    Accumulate<kMaxColumns, 1>(columns, flip);
  } else {
    b.CheckBounds(columns, kDepth / 8);
    for (int n = 0; n < columns; ++n) {
      Widen(b.Chunk(n, 0), tiles.b + n * kDepth);
      Widen(b.Chunk(n, 1), tiles.b + n * kDepth + 8);
    }
    Accumulate<1, kDepth>(columns, flip);
  }
}

const WgmmaOperands& OperandsOf(const Warp& warp, int lane, size_t index) {
  return warp.threads[lane].wgmmas.pending()[index];
}

void LoadA(const Warp& warp, size_t index) {
  const WgmmaOperands& operands = OperandsOf(warp, 0, index);
  if (operands.a_in_registers) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto& a = OperandsOf(warp, lane, index).a_registers;
      for (int i = 0; i < 4; ++i) tiles.a[lane % 4 + i / 2 * 4][i % 2][lane / 4] = a[i];
    }
    return;
  }
  const SharedMatrix a(operands.a);
  a.CheckBounds(kWarpgroupWarps * kRows, kDepth / 8);
  const int first_row = warp.index % kWarpgroupWarps * kRows;
  for (int row = 0; row < kRows; ++row) {
    uint32_t pairs[kDepth / 2];
    std::memcpy(pairs, a.Chunk(first_row + row, 0), kChunk);
    std::memcpy(pairs + 4, a.Chunk(first_row + row, 1), kChunk);
    for (int pair = 0; pair < kDepth / 2; ++pair) tiles.a[pair][row / 8][row % 8] = pairs[pair];
  }
}

// Calls `visit` with each of the lanes' sums and its place in `tiles`.
template <class Visit>
void ForEachSum(const Warp& warp, size_t index, Visit visit) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const WgmmaOperands& operands = OperandsOf(warp, lane, index);
    auto* own = static_cast<float*>(operands.sums);
    float* tile = reinterpret_cast<float*>(tiles.sums[lane % 4 * 2]) + lane / 4;
    for (int left = operands.columns; left > 0; left -= 8, own += 4, tile += 8 * kRows) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) visit(own[i], tile[i % 2 * kRows + i / 2 * 8]);
    }
  }
}

void MultiplyBytes(const Warp& warp, size_t index) {
  const WgmmaOperands& operands = OperandsOf(warp, 0, index);
  const SharedMatrix b(operands.b, /*swizzled=*/false);
  b.CheckBounds(operands.columns, 2);
  ByteRows a;
  int* sums[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const WgmmaOperands& own = OperandsOf(warp, lane, index);
    a.Take(lane, own.a_registers.data());
    sums[lane] = static_cast<int*>(own.sums);
    if (!operands.add) std::fill_n(sums[lane], operands.columns / 2, 0);
  }
  for (int first = 0; first < operands.columns; first += 8) {
    uint8_t columns[8][32];
    for (int i = 0; i < 16; ++i) {
      std::memcpy(&columns[i / 2][i % 2 * kChunk], b.Chunk(first + i / 2, i % 2), kChunk);
    }
    for (int lane = 0; lane < kLanes; ++lane) a.Multiply(lane, columns, sums[lane] + first / 2);
  }
}

void CheckUniform(Warp& warp, size_t index) {
  const auto shared_part = [](const WgmmaOperands& o) {
    return std::tie(o.columns, o.add, o.b_transposed, o.a_in_registers, o.a, o.b);
  };
  const WgmmaOperands& first = OperandsOf(warp, 0, index);
  for (int lane = 1; lane < kLanes; ++lane) {
    if (shared_part(OperandsOf(warp, lane, index)) != shared_part(first)) {
      FailInKernel("the lanes of a warp gave wgmma different descriptors");
    }
  }
  warp.wgmma_digest = (warp.wgmma_digest * 31 + first.a) * 31 + first.b;
}

void Multiply(void* const* keeps, unsigned lanes) {
  if (lanes != kAllLanes) FailInKernel("wgmma needs all 32 lanes");
  Warp& warp = *running_thread->warp;
  const int keep = *static_cast<const int*>(keeps[0]);
  const size_t due = warp.threads[0].wgmmas.Due(keep);
  for (const Thread& thread : warp.threads) {
    if (thread.wgmmas.Due(keep) != due) FailInKernel("the lanes of a warp diverged around wgmma");
  }
  // Consecutive instructions with the same sums leave them in `tiles`.
  const auto continues = [&](size_t i) {
    return i > 0 && i < due && OperandsOf(warp, 0, i).sums == OperandsOf(warp, 0, i - 1).sums &&
           OperandsOf(warp, 0, i).columns == OperandsOf(warp, 0, i - 1).columns;
  };
  for (size_t i = 0; i < due; ++i) {
    CheckUniform(warp, i);
    const WgmmaOperands& operands = OperandsOf(warp, 0, i);
    if (operands.bytes) {
      MultiplyBytes(warp, i);
      continue;
    }
    if (!operands.add) {
      std::memset(tiles.sums, 0, operands.columns * sizeof tiles.sums[0]);
    } else if (!continues(i)) {
      ForEachSum(warp, i, [](float own, float& tile) { tile = own; });
    }
    LoadA(warp, i);
    MultiplyByB(operands);
    if (!continues(i + 1)) ForEachSum(warp, i, [](float& own, float tile) { own = tile; });
  }
  for (Thread& thread : warp.threads) thread.wgmmas.Retire(keep);
}

}  // namespace

void StartWgmma(const WgmmaOperands& operands) {
  if (!running_thread->wgmma_fenced) FailInKernel("a wgmma lacks its fence");
  running_thread->wgmmas.Add(operands);
}

void FenceWgmmas() { running_thread->wgmma_fenced = true; }

void CommitWgmmaGroup() { running_thread->wgmmas.Commit(); }

void FinishWgmmaGroups(int keep) {
  running_thread->wgmma_fenced = false;
  // Other warps go first, and overwrite any operand that was released too soon.
  if (running_thread->lane == 0) {
    RequireHopper();
    Defer();
  }
  JoinWarp(kAllLanes, Multiply, &keep);
}

}  // namespace longleaf::emulator
