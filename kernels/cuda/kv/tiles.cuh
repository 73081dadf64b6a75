// How keys and values reach shared memory for mma.sync: through a ring of buffers, in which a
// tile's keys and then its values are one item each. Every warp copies its share of each item.
//
// `Keys` says where keys lie, and which of them matter:
//   Range any                       the keys that some member sees
//   const std::byte* keys, values   planes
//   unsigned Run(int key)           which of a plane's runs starts with this key
//   bool kGathers                   whether it has these too, for a tree:
//   bool InOrder(Range keys)        whether these lie at their positions
//   TokenPlace Gather(int key)      where a key lies, even if not
//
// Keys that no member sees become zeros: their slots may hold NaN, or their pages be gone.
#pragma once

#include <type_traits>

#include "kernels/cuda/kv/plane.cuh"

namespace longleaf::cuda_kv {

// A PlaneFormat that is known when compiling.
template <int kHeadSize, bool kIsInt8>
struct StaticFormat {
  static constexpr int kHead = kHeadSize;
  static constexpr bool kInt8 = kIsInt8;
  static constexpr int kChunks = kHead / kChunk;

  LONGLEAF_SHARED static constexpr PlaneFormat Plane() { return {kHead, kInt8}; }
};

// Calls `use` with the std::type_identity of a format's static twin.
template <class Use>
auto WithFormat(PlaneFormat format, Use use) {
  if (format.int8) {
    return format.head_size == 64 ? use(std::type_identity<StaticFormat<64, true>>())
                                  : use(std::type_identity<StaticFormat<128, true>>());
  }
  return format.head_size == 64 ? use(std::type_identity<StaticFormat<64, false>>())
                                : use(std::type_identity<StaticFormat<128, false>>());
}

// What both rings share: their sizes, and which keys an item holds.
template <class Format, int kTile, int kBlockWarps>
class RingBase : public Format {
 public:
  static constexpr int kKeys = kTile;
  static constexpr int kWarps = kBlockWarps;
  static constexpr int kWarpKeys = kKeys / kWarps;
  static_assert(kWarpKeys % kRunTokens == 0);

  // A spare chunk after each vector keeps ldmatrix free of bank conflicts.
  using Vector = uint4[Format::kChunks + 1];

  template <class Keys>
  __device__ __forceinline__ static int FirstKey(const Keys& keys, unsigned item = 0) {
    return (keys.any.begin & -kKeys) + static_cast<int>(item / 2 * kKeys);
  }

 protected:
  static constexpr int kStep = kLanes / Format::kChunks;  // Vectors that a warp covers at once.

  template <class Keys>
  __device__ __forceinline__ static const std::byte* PlaneOf(const Keys& keys, unsigned item) {
    return item % 2 == 0 ? keys.keys : keys.values;
  }
  __device__ __forceinline__ static bool Touches(Range range, int run) {
    return run < range.end && run + kRunTokens > range.begin;
  }
  // Where this lane's key lies, among the warp's from `first`.
  template <class Keys>
  __device__ __forceinline__ static TokenPlace GatherOwn(const Keys& keys, int first) {
    static_assert(kWarpKeys == kLanes);
    return Contains(keys.any, first + Lane()) ? keys.Gather(first + Lane()) : TokenPlace();
  }
};

// The whole block calls Start, and then Advance for each item. That has a barrier, and returns the
// item's vectors, which last until the next call.
template <class Format, int kTile, int kBlockWarps, int kBuffers>
class Bf16Ring : public RingBase<Format, kTile, kBlockWarps> {
  using Base = RingBase<Format, kTile, kBlockWarps>;
  using Base::kStep;

 public:
  using Base::kChunks;
  using Base::kWarpKeys;
  using typename Base::Vector;

  struct Shared {
    Vector buffers[kBuffers][kTile];
  };

  __device__ __forceinline__ explicit Bf16Ring(Shared& shared) : shared_(shared) {}

  template <class Keys>
  __device__ __forceinline__ void Start(const Keys& keys) {
#pragma unroll
    for (int i = 0; i < kBuffers - 1; ++i) Load(keys, i);
  }
  template <class Keys>
  __device__ __forceinline__ const Vector* Advance(const Keys& keys) {
    WaitCopies<kBuffers - 2>();
    __syncthreads();
    Load(keys, item_ + kBuffers - 1);
    return shared_.buffers[item_++ % kBuffers];
  }

 private:
  static constexpr int kVectorBytes = kChunks * kChunkBytes;

  // Commits a group even past the last tile, so that Advance can count them.
  template <class Keys>
  __device__ __forceinline__ void Load(const Keys& keys, unsigned item) {
    const int first = Base::FirstKey(keys, item);
    if (first < keys.any.end) {
      Copy(keys, Base::PlaneOf(keys, item), first + Warp() * kWarpKeys,
           shared_.buffers[item % kBuffers] + Warp() * kWarpKeys);
    }
    CommitCopies();
  }

  // The warp's keys from `first`.
  template <class Keys>
  __device__ __forceinline__ static void Copy(const Keys& keys, const std::byte* plane, int first,
                                              Vector* to) {
    const int chunk = Lane() % kChunks;
    const int own = Lane() / kChunks;
    if constexpr (Keys::kGathers) {
      if (!keys.InOrder({first, first + kWarpKeys})) {
        const TokenPlace place = Base::GatherOwn(keys, first);
        const int64_t offset = place.run + place.index * kVectorBytes;
#pragma unroll 1
        for (int i = 0; i < kWarpKeys; i += kStep) {
          const std::byte* from = plane + __shfl_sync(kAllLanes, offset, i + own);
          CopyAsync16(&to[i + own][chunk], from + chunk * kChunkBytes,
                      Contains(keys.any, first + i + own));
        }
        return;
      }
    }
#pragma unroll
    for (int run = 0; run < kWarpKeys; run += kRunTokens) {
      const int key = first + run;
      const int64_t index = Base::Touches(keys.any, key) ? keys.Run(key) : 0;
      const std::byte* from = plane + Lane() * kChunkBytes + index * (kRunTokens * kVectorBytes);
#pragma unroll
      for (int i = 0; i < kRunTokens; i += kStep) {
        CopyAsync16(&to[run + i + own][chunk], from + i * kVectorBytes,
                    Contains(keys.any, key + i + own));
      }
    }
  }

  Shared& shared_;
  unsigned item_ = 0;
};

// The same for int8. The buffers hold codes, which each warp decodes for all, however few of them
// have members. That frees the buffer at once, so all of them are in flight.
template <class Format, int kTile, int kBlockWarps, int kBuffers>
class Int8Ring : public RingBase<Format, kTile, kBlockWarps> {
  using Base = RingBase<Format, kTile, kBlockWarps>;
  using Base::kStep;

  struct alignas(kChunkBytes) Run {
    std::byte codes[kRunTokens][Format::kHead];
    Bf16 scales[kRunTokens];
  };
  static_assert(sizeof(Run) == Format::Plane().RunBytes());

 public:
  using Base::kChunks;
  using Base::kWarpKeys;
  using typename Base::Vector;

  struct Shared {
    Vector decoded[kTile];
    Run buffers[kBuffers][kBlockWarps][kWarpKeys / kRunTokens];
  };

  __device__ __forceinline__ explicit Int8Ring(Shared& shared) : shared_(shared) {}

  template <class Keys>
  __device__ __forceinline__ void Start(const Keys& keys) {
#pragma unroll 1
    for (int i = 0; i < kBuffers; ++i) Load(keys, i);
  }
  template <class Keys>
  __device__ __forceinline__ const Vector* Advance(const Keys& keys) {
    WaitCopies<kBuffers - 1>();
    __syncthreads();
    const int first = Base::FirstKey(keys, item_) + Warp() * kWarpKeys;
    Expand({keys.any.begin - first, keys.any.end - first});
    __syncthreads();
    Load(keys, item_++ + kBuffers);
    return shared_.decoded;
  }

 private:
  // Commits a group even past the last tile, so that Advance can count them.
  template <class Keys>
  __device__ __forceinline__ void Load(const Keys& keys, unsigned item) {
    Copy(keys, Base::PlaneOf(keys, item), Base::FirstKey(keys, item) + Warp() * kWarpKeys,
         shared_.buffers[item % kBuffers][Warp()]);
    CommitCopies();
  }

  // The warp's keys from `first`.
  template <class Keys>
  __device__ __forceinline__ static void Copy(const Keys& keys, const std::byte* plane, int first,
                                              Run* to) {
    if constexpr (Keys::kGathers) {
      if (!keys.InOrder({first, first + kWarpKeys})) {
        if (!Contains(keys.any, first + Lane())) return;
        const TokenPlace place = Base::GatherOwn(keys, first);
        const Run& from = *reinterpret_cast<const Run*>(plane + place.run);
        Run& own = to[Lane() / kRunTokens];
#pragma unroll
        for (int at = 0; at < Format::kHead; at += kChunkBytes) {
          CopyAsync16(&own.codes[Lane() % kRunTokens][at], &from.codes[place.index][at]);
        }
        own.scales[Lane() % kRunTokens] = from.scales[place.index];
        return;
      }
    }
    constexpr int kRunBytes = sizeof(Run);
    const int own = Lane() * kChunkBytes;
#pragma unroll
    for (int run = 0; run < kWarpKeys; run += kRunTokens) {
      if (!Base::Touches(keys.any, first + run)) continue;
      const std::byte* from = plane + own + int64_t{keys.Run(first + run)} * kRunBytes;
      std::byte* into = reinterpret_cast<std::byte*>(&to[run / kRunTokens]) + own;
#pragma unroll
      for (int at = 0; at < kRunBytes; at += kLanes * kChunkBytes) {
        if (own < kRunBytes - at) CopyAsync16(into + at, from + at);
      }
    }
  }

  // Decodes the warp's share of the item, of which `seen` matters.
  __device__ __forceinline__ void Expand(Range seen) {
    const int chunk = Lane() % kChunks;
    const int own = Lane() / kChunks;
#pragma unroll 1
    for (int first = 0; first < kWarpKeys; first += kRunTokens) {
      const Run& run = shared_.buffers[item_ % kBuffers][Warp()][first / kRunTokens];
#pragma unroll
      for (int i = 0; i < kRunTokens; i += kStep) {
        const uint2 codes = reinterpret_cast<const uint2*>(run.codes + i)[Lane()];
        const int key = first + i + own;
        const float scale = Contains(seen, key) ? __bfloat162float(run.scales[i + own]) : 0;
        shared_.decoded[Warp() * kWarpKeys + key][chunk] =
            Narrow(DecodeInt8(codes.x, codes.y, scale));
      }
    }
  }

  Shared& shared_;
  unsigned item_ = 0;
};

template <class Format, int kTile, int kBlockWarps, int kBuffers>
using Ring = std::conditional_t<Format::kInt8, Int8Ring<Format, kTile, kBlockWarps, kBuffers>,
                                Bf16Ring<Format, kTile, kBlockWarps, kBuffers>>;

}  // namespace longleaf::cuda_kv
