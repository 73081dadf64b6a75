// mma.sync, ldmatrix and stmatrix as warp-wide instructions. kernels/cuda/ptx.cuh gives the
// layouts.
#pragma once

#include <cstdint>

namespace longleaf::emulator {

void MultiplyFragments(float* c, const uint32_t* a, uint32_t b0, uint32_t b1);
void LoadFragments(uint32_t* registers, int count, bool transposed, const void* row);
void StoreFragments(void* row, const uint32_t* registers);

}  // namespace longleaf::emulator
