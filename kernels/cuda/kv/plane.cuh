// Reading and writing a plane's vectors, in bf16 or as int8 codes. A thread takes one chunk of a
// vector's channels, and neighbouring lanes take the rest.
#pragma once

#include "kernels/cuda/kv/lanes.cuh"
#include "kernels/int8.h"

namespace longleaf::cuda_kv {

// A chunk as a plane holds it. Codes fill only the first two words.
struct StoredChunk {
  uint4 words = {};
  Bf16 scale = {};
};

// Exact. A code becomes the low byte of 2^23, which is quicker than a conversion.
__device__ __forceinline__ Octet DecodeInt8(uint32_t first, uint32_t second, float scale) {
  Octet x;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const uint32_t biased = (i < 4 ? first : second) ^ 0x80808080;
    const float shifted = __uint_as_float(__byte_perm(biased, 0x4B000000, 0x7440 + i % 4));
    x[i] = __fmul_rn(__fsub_rn(shifted, 0x1p23F + 128), scale);
  }
  return x;
}

__device__ __forceinline__ Octet Decode(PlaneFormat format, const StoredChunk& chunk) {
  return format.int8 ? DecodeInt8(chunk.words.x, chunk.words.y, __bfloat162float(chunk.scale))
                     : Widen(chunk.words);
}

// One token's key or value.
class StoredVector {
 public:
  __device__ __forceinline__ StoredVector(PlaneFormat format, std::byte* plane, TokenPlace place)
      : format_(format),
        numbers_(plane + place.run + format.NumbersAt(place.index)),
        scale_(reinterpret_cast<Bf16*>(plane + place.run + format.ScaleAt(place.index))) {}

  __device__ __forceinline__ StoredChunk Read(int channel) const {
    if (!format_.int8) return {*At<uint4>(channel)};
    const uint2 codes = *At<uint2>(channel);
    return {{codes.x, codes.y, 0, 0}, *scale_};
  }
  // The first chunk brings the scale.
  __device__ __forceinline__ void Write(int channel, const StoredChunk& chunk) const {
    if (!format_.int8) {
      *At<uint4>(channel) = chunk.words;
      return;
    }
    *At<uint2>(channel) = {chunk.words.x, chunk.words.y};
    if (channel == 0) *scale_ = chunk.scale;
  }
  __device__ __forceinline__ float operator[](int channel) const {
    return format_.int8 ? __fmul_rn(*At<int8_t>(channel), __bfloat162float(*scale_))
                        : __bfloat162float(*At<Bf16>(channel));
  }

 private:
  template <class T>
  __device__ __forceinline__ T* At(int channel) const {
    return reinterpret_cast<T*>(numbers_ + channel * format_.NumberBytes());
  }

  PlaneFormat format_;
  std::byte* numbers_;
  Bf16* scale_;
};

}  // namespace longleaf::cuda_kv
