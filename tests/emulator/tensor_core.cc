#include "tests/emulator/tensor_core.h"

#include <cstring>

#include "tests/emulator/cluster.h"

namespace longleaf::emulator {
namespace {

using Row = float __attribute__((vector_size(32)));
using PackedRow = uint32_t __attribute__((vector_size(32)));

struct {
  uint32_t a[16][8];  // [row][pair of k]
  PackedRow b[8];     // [pair of k][column]
  Row c[16];
} tiles;

void RequireWholeWarp(unsigned lanes) {
  if (lanes != kAllLanes) FailInKernel("mma, ldmatrix and stmatrix need all 32 lanes");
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
    tiles.c[row] = sum;
  }
}

template <class Sum>
struct Fragments {
  Sum* c;
  const uint32_t* a;
  uint32_t b[2];
};

void Multiply(void* const* operands, unsigned lanes) {
  RequireWholeWarp(lanes);
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<const Fragments<float>*>(operands[lane]);
    const unsigned g = lane / 4;
    const unsigned pair = lane % 4;
#pragma GCC unroll 4
    for (unsigned i = 0; i < 4; ++i) {
      tiles.a[g + i % 2 * 8][pair + i / 2 * 4] = own.a[i];
      tiles.c[g + i / 2 * 8][pair * 2 + i % 2] = own.c[i];
    }
    tiles.b[pair][g] = own.b[0];
    tiles.b[pair + 4][g] = own.b[1];
  }
  MultiplyTiles();
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    float* c = static_cast<const Fragments<float>*>(operands[lane])->c;
#pragma GCC unroll 4
    for (unsigned i = 0; i < 4; ++i) c[i] = tiles.c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

void MultiplyBytes(void* const* operands, unsigned lanes) {
  RequireWholeWarp(lanes);
  const auto of = [&](int lane) { return static_cast<const Fragments<int>*>(operands[lane]); };
  ByteRows a;
  uint8_t b[8][32];
  for (int lane = 0; lane < kLanes; ++lane) {
    a.Take(lane, of(lane)->a);
    for (int i = 0; i < 2; ++i)
      std::memcpy(&b[lane / 4][16 * i + lane % 4 * 4], &of(lane)->b[i], 4);
  }
  for (int lane = 0; lane < kLanes; ++lane) a.Multiply(lane, b, of(lane)->c);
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
    CheckShared(row, kChunk, kChunk);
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

struct Store {
  void* row;
  const uint32_t* registers;
};

void StoreMatrices(void* const* operands, unsigned lanes) {
  RequireWholeWarp(lanes);
  for (int lane = 0; lane < kLanes; ++lane) {
    auto* row = static_cast<uint32_t*>(static_cast<Store*>(operands[lane])->row);
    CheckShared(row, kChunk, kChunk);
    for (int pair = 0; pair < 4; ++pair) {
      row[pair] = static_cast<Store*>(operands[lane % 8 * 4 + pair])->registers[lane / 8];
    }
  }
}

}  // namespace

void MultiplyFragments(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Fragments<float> fragments = {c, a, {b0, b1}};
  JoinWarp(kAllLanes, Multiply, &fragments);
}

void MultiplyByteFragments(int* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Fragments<int> fragments = {c, a, {b0, b1}};
  JoinWarp(kAllLanes, MultiplyBytes, &fragments);
}

void ByteRows::Take(int lane, const uint32_t* a) {
  for (int i = 0; i < 4; ++i) {
    std::memcpy(&rows[lane / 4 + i % 2 * 8][i / 2 * 16 + lane % 4 * 4], &a[i], sizeof a[i]);
  }
}

void ByteRows::Multiply(int lane, const uint8_t (&columns)[8][32], int* c) const {
  for (int i = 0; i < 4; ++i) {
    const int8_t* row = rows[lane / 4 + i / 2 * 8];
    const uint8_t* column = columns[lane % 4 * 2 + i % 2];
    int sum = 0;
    for (int k = 0; k < 32; ++k) sum += row[k] * column[k];
    c[i] += sum;
  }
}

void LoadFragments(uint32_t* registers, int count, bool transposed, const void* row) {
  static constexpr WarpInstruction kForms[2][2] = {{LoadMatrices<2, false>, LoadMatrices<2, true>},
                                                   {LoadMatrices<4, false>, LoadMatrices<4, true>}};
  Load load{registers, row};
  JoinWarp(kAllLanes, kForms[count == 4][transposed], &load);
}

void StoreFragments(void* row, const uint32_t* registers) {
  Store store{row, registers};
  JoinWarp(kAllLanes, StoreMatrices, &store);
}

}  // namespace longleaf::emulator
