// How flash attention's keys and values reach shared memory.
//
// `Keys` says where keys lie, and which of them matter:
//   Range any, all                  the keys that some member sees, and those that all see
//   const std::byte* keys, values   planes
//   TokenPlace Find(int key)
//   bool InOrderBelow(int key)      whether earlier keys follow each other within their pages
//
// Keys that no member sees become zeros: their slots may hold NaN, or their pages be gone.
#pragma once

#include "kernels/cuda/kv/plane.cuh"

namespace longleaf::cuda_kv {

inline constexpr int kFlashWarps = 4;
inline constexpr int kFlashThreads = kFlashWarps * kLanes;
inline constexpr int kTileKeys = kFlashWarps * kRunTokens;  // Each warp loads a run.

// Vectors of a head's size, dealt round eight rows that each start one chunk further into the
// banks. ldmatrix meets no conflict, and unlike a swizzle this leaves a lane one address plus
// constants.
template <int kHead, int kVectors>
struct SkewedTile {
  static constexpr int kChunks = kHead / kChunk;

  // Vector 8 * eight + row.
  __device__ __forceinline__ uint4* At(int eight, int row, int chunk) {
    return &rows[row][eight * kChunks + chunk];
  }

  uint4 rows[8][kVectors / 8 * kChunks + 1];
};

// A tile is named by its first key.
__device__ __forceinline__ int StageOf(unsigned first) {
  return static_cast<int>(first / kTileKeys % 2);
}

// A pipeline of two stages, in shared memory. The whole block calls Start, and then Advance for
// each tile, which readies its keys and values and completes any copies from before Start.
template <int kHeadSize>
class Bf16Tiles {
 public:
  static constexpr int kHead = kHeadSize;
  static constexpr bool kInt8 = false;
  using Tile = SkewedTile<kHead, kTileKeys>;

  template <class Keys>
  __device__ __forceinline__ void Start(const Keys& keys, int first) {
    Load(keys, first);
  }
  template <class Keys>
  __device__ __forceinline__ void Advance(const Keys& keys, int first) {
    WaitCopies<0>();
    __syncthreads();
    if (first + kTileKeys < keys.any.end) Load(keys, first + kTileKeys);
  }
  __device__ __forceinline__ Tile& keys(int first) { return keys_[StageOf(first)]; }
  __device__ __forceinline__ Tile& values(int first) { return values_[StageOf(first)]; }

 private:
  template <class Keys>
  __device__ __forceinline__ void Load(const Keys keys, int first) {
    constexpr int kStep = kLanes / Tile::kChunks;
    constexpr int kVectorBytes = kHead * sizeof(Bf16);
    const int stage = StageOf(first);
    const int chunk = Lane() % Tile::kChunks;
    const int own = Lane() / Tile::kChunks;
    const int run = first + Warp() * kRunTokens;
    const auto copy = [&](int i, int64_t offset) {
      const bool seen = Contains(keys.any, run + own + i);
      const int eight = Warp() * (kRunTokens / 8) + i / 8;
      CopyAsync16(keys_[stage].At(eight, own + i % 8, chunk), keys.keys + offset, seen);
      CopyAsync16(values_[stage].At(eight, own + i % 8, chunk), keys.values + offset, seen);
    };
    if (keys.InOrderBelow(run + kRunTokens)) {
      const bool seen = run < keys.any.end && run + kRunTokens > keys.any.begin;
      const int64_t offset = (seen ? keys.Find(run).run : 0) + Lane() * kChunkBytes;
#pragma unroll
      for (int i = 0; i < kRunTokens; i += kStep) copy(i, offset + i * kVectorBytes);
    } else {
#pragma unroll 1
      for (int i = 0; i < kRunTokens; i += kStep) {
        const int key = run + own + i;
        const TokenPlace place = Contains(keys.any, key) ? keys.Find(key) : TokenPlace();
        copy(i, place.run + (place.index * kVectorBytes + chunk * kChunkBytes));
      }
    }
    CommitCopies();
  }

  Tile keys_[2];
  Tile values_[2];
};

// The same for int8. The stages hold codes, so as many bytes are in flight as with bf16. All warps
// share the work of decoding a tile, however few of them have members.
template <int kHeadSize>
class Int8Tiles {
 public:
  static constexpr int kHead = kHeadSize;
  static constexpr bool kInt8 = true;
  using Tile = SkewedTile<kHead, kTileKeys>;

  template <class Keys>
  __device__ __forceinline__ void Start(const Keys& keys, int first) {
#pragma unroll 1
    for (int stage = 0; stage < 2; ++stage) Load(keys, first + stage * kTileKeys);
  }
  template <class Keys>
  __device__ __forceinline__ void Advance(const Keys& keys, int first) {
    WaitCopies<1>();
    __syncthreads();
    const int run = first + Warp() * kRunTokens;
    Expand({keys.any.begin - run, keys.any.end - run}, StageOf(first));
    __syncthreads();
    Load(keys, first + 2 * kTileKeys);
  }
  // The two trade places with each stage. Fixed addresses would be hoisted out of the loop, into
  // registers that prefill does not have.
  __device__ __forceinline__ Tile& keys(int first) { return tiles_[StageOf(first)]; }
  __device__ __forceinline__ Tile& values(int first) { return tiles_[StageOf(first) ^ 1]; }

 private:
  struct alignas(kChunkBytes) Run {
    std::byte codes[kRunTokens][kHead];
    Bf16 scales[kRunTokens];
  };
  static_assert(sizeof(Run) == PlaneFormat{kHead, kInt8}.RunBytes());

  // Half a warp takes each plane. Commits a group even past the last tile, so that Advance can
  // count them.
  template <class Keys>
  __device__ __forceinline__ void Load(const Keys keys, int first) {
    constexpr int kRunBytes = sizeof(Run);
    const int run = first + Warp() * kRunTokens;
    const int own = Lane() % kRunTokens;
    const std::byte* plane = Lane() < kRunTokens ? keys.keys : keys.values;
    Run& to = runs_[StageOf(first)][Warp()][Lane() / kRunTokens];
    const bool seen = run < keys.any.end && run + kRunTokens > keys.any.begin;
    const bool in_order = keys.InOrderBelow(run + kRunTokens);
    if (in_order && seen) {
      const std::byte* from = plane + keys.Find(run).run + own * kChunkBytes;
      std::byte* into = reinterpret_cast<std::byte*>(&to) + own * kChunkBytes;
#pragma unroll
      for (int at = 0; at < kRunBytes; at += kRunTokens * kChunkBytes) {
        if (own * kChunkBytes < kRunBytes - at) CopyAsync16(into + at, from + at);
      }
    } else if (!in_order && Contains(keys.any, run + own)) {
      const TokenPlace place = keys.Find(run + own);
      const Run& from = *reinterpret_cast<const Run*>(plane + place.run);
#pragma unroll
      for (int at = 0; at < kHead; at += kChunkBytes) {
        CopyAsync16(&to.codes[own][at], &from.codes[place.index][at]);
      }
      to.scales[own] = from.scales[place.index];
    }
    CommitCopies();
  }

  // Decodes the warp's run, of which `seen` matters.
  __device__ __forceinline__ void Expand(Range seen, int stage) {
    constexpr int kStep = kLanes / Tile::kChunks;
    const int chunk = Lane() % Tile::kChunks;
    const int own = Lane() / Tile::kChunks;
#pragma unroll 1
    for (int plane = 0; plane < 2; ++plane) {
      const Run& run = runs_[stage][Warp()][plane];
#pragma unroll
      for (int i = 0; i < kRunTokens; i += kStep) {
        const uint2 codes = reinterpret_cast<const uint2*>(run.codes + i)[Lane()];
        const float scale = Contains(seen, own + i) ? __bfloat162float(run.scales[own + i]) : 0;
        *tiles_[plane ^ stage].At(Warp() * (kRunTokens / 8) + i / 8, own + i % 8, chunk) =
            Narrow(DecodeInt8(codes.x, codes.y, scale));
      }
    }
  }

  Tile tiles_[2];
  Run runs_[2][kFlashWarps][2];  // [stage][warp][keys, values]
};

// Calls `use` with the std::type_identity of the tiles for a format.
template <class Use>
auto WithTiles(PlaneFormat format, Use use) {
  if (format.int8) {
    return format.head_size == 64 ? use(std::type_identity<Int8Tiles<64>>())
                                  : use(std::type_identity<Int8Tiles<128>>());
  }
  return format.head_size == 64 ? use(std::type_identity<Bf16Tiles<64>>())
                                : use(std::type_identity<Bf16Tiles<128>>());
}

}  // namespace longleaf::cuda_kv
