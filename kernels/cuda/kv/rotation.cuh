// Rotary embedding, for blocks of kRotateThreads whose threads hold a chunk of a head each.
#pragma once

#include "kernels/cuda/kv/lanes.cuh"
#include "kernels/cuda/kv/write.h"

namespace longleaf::cuda_kv {

inline constexpr int kRotateThreads = 128;
inline constexpr int kMaxPairs = 64;

struct RotationSmem {
  float channels[kChunk][kRotateThreads];
  float2 turns[kMaxPairs];
};

// The cosine and sine for the calling thread's pair of channels.
__device__ __forceinline__ float2 Angle(const AttentionRule& rule, const Rotation& rotation,
                                        int turning, int position) {
  const Turn turn = Turn::Of(rule, turning, position, rotation.gain);
  double sine = 0;
  double cosine = 0;
  sincos(turn.position * rotation.frequencies[Thread()], &sine, &cosine);
  return {static_cast<float>(cosine * turn.gain), static_cast<float>(sine * turn.gain)};
}

// By a whole warp, through shared memory: a channel's partner may be anywhere in another lane.
__device__ __forceinline__ Octet Rotate(const Octet& x, int chunk, const float2* turns, int pairs) {
  auto& channels = Smem<RotationSmem>().channels;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) channels[i][Thread()] = x[i];
  __syncwarp();
  Octet rotated = x;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int channel = chunk * kChunk + i;
    if (channel >= 2 * pairs) continue;
    const bool first_half = channel < pairs;
    const int partner = first_half ? channel + pairs : channel - pairs;
    const float2 turn = turns[min(channel, partner)];
    rotated[i] = __fmaf_rn(channels[partner % kChunk][Thread() - chunk + partner / kChunk],
                           first_half ? -turn.y : turn.y, __fmul_rn(x[i], turn.x));
  }
  __syncwarp();
  return rotated;
}

}  // namespace longleaf::cuda_kv
