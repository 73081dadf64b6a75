#include "tests/emulator/tensor_core.h"

#include <cstring>

#include "tests/emulator/simt.h"

namespace longleaf::emulator {
namespace {

using Row = float __attribute__((vector_size(32)));
using PackedRow = uint32_t __attribute__((vector_size(32)));

// The warp's operands, gathered as lanes arrive. No other warp runs meanwhile, since a warp yields
// only when all its lanes wait, and these instructions need them all.
struct {
  uint32_t a[16][8];  // [row][pair of k]
  PackedRow b[8];     // [pair of k][column]
  Row c[16];
  Row d[16];
} tiles;

void RequireWholeWarp(unsigned lanes) {
  if (lanes != kAllLanes) FailInKernel("mma and ldmatrix need all 32 lanes");
}

__attribute__((target_clones("avx2", "default"))) void MultiplyTiles() {
  for (int row = 0; row < 16; ++row) {
    Row sum = tiles.c[row];
#pragma GCC unroll 8
    for (int pair = 0; pair < 8; ++pair) {
      const PackedRow a = PackedRow{} + tiles.a[row][pair];
      const PackedRow b = tiles.b[pair];
      sum += reinterpret_cast<Row>(a << 16) * reinterpret_cast<Row>(b << 16) +
             reinterpret_cast<Row>(a & 0xFFFF0000) * reinterpret_cast<Row>(b & 0xFFFF0000);
    }
    tiles.d[row] = sum;
  }
}

void Multiply(void* const* accumulators, unsigned lanes) {
  RequireWholeWarp(lanes);
  MultiplyTiles();
  for (int lane = 0; lane < kLanes; ++lane) {
    auto* c = static_cast<float*>(accumulators[lane]);
    for (int i = 0; i < 4; ++i) c[i] = tiles.d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

struct Load {
  uint32_t* registers;
  const void* row;
};

template <int kCount, bool kTransposed>
void LoadMatrices(void* const* operands, unsigned lanes) {
  RequireWholeWarp(lanes);
  uint16_t matrices[kCount][8][8];
  for (int lane = 0; lane < 8 * kCount; ++lane) {
    const void* row = static_cast<Load*>(operands[lane])->row;
    CheckSharedChunk(row);
    std::memcpy(matrices[lane / 8][lane % 8], row, sizeof matrices[0][0]);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const int g = lane / 4;
    const int t = lane % 4 * 2;
    for (int i = 0; i < kCount; ++i) {
      const uint32_t low = kTransposed ? matrices[i][t][g] : matrices[i][g][t];
      const uint32_t high = kTransposed ? matrices[i][t + 1][g] : matrices[i][g][t + 1];
      static_cast<Load*>(operands[lane])->registers[i] = low | high << 16;
    }
  }
}

}  // namespace

void MultiplyFragments(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  const int g = LaneId() / 4;
  const int pair = LaneId() % 4;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    tiles.a[g + i % 2 * 8][pair + i / 2 * 4] = a[i];
    tiles.c[g + i / 2 * 8][pair * 2 + i % 2] = c[i];
  }
  tiles.b[pair][g] = b0;
  tiles.b[pair + 4][g] = b1;
  JoinWarp(kAllLanes, Multiply, c);
}

void LoadFragments(uint32_t* registers, int count, bool transposed, const void* row) {
  static constexpr WarpInstruction kForms[2][2] = {{LoadMatrices<2, false>, LoadMatrices<2, true>},
                                                   {LoadMatrices<4, false>, LoadMatrices<4, true>}};
  Load load{registers, row};
  JoinWarp(kAllLanes, kForms[count == 4][transposed], &load);
}

}  // namespace longleaf::emulator
