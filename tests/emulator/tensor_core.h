// mma.sync, ldmatrix and stmatrix as warp-wide instructions. kernels/cuda/ptx.cuh gives the
// layouts.
#pragma once

#include <cstdint>

namespace longleaf::emulator {

void MultiplyFragments(float* c, const uint32_t* a, uint32_t b0, uint32_t b1);
void MultiplyByteFragments(int* c, const uint32_t* a, uint32_t b0, uint32_t b1);
void LoadFragments(uint32_t* registers, int count, bool transposed, const void* row);
void StoreFragments(void* row, const uint32_t* registers);

// A warp's 16 rows of 32 signed bytes, for mma.sync and wgmma alike.
struct ByteRows {
  int8_t rows[16][32];

  void Take(int lane, const uint32_t* a);
  // Adds to a lane's four sums. `columns` has the 32 unsigned bytes of each of eight.
  void Multiply(int lane, const uint8_t (&columns)[8][32], int* c) const;
};

}  // namespace longleaf::emulator
