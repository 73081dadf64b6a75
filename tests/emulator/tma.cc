#include "tests/emulator/tma.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "tests/emulator/barriers.h"
#include "tests/emulator/cluster.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/state.h"

namespace longleaf::emulator {
namespace {

constexpr size_t kBoxAlignment = 128;

struct EncodedMap {
  static constexpr uint64_t kMark = 0x70614D726F736E54;

  uint64_t mark;
  TensorMap map;
};
static_assert(sizeof(EncodedMap) <= sizeof(CUtensorMap));

int ElementBytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return 4;
    default:
      Fail("a tensor map's type is not emulated");
  }
}

// The limits are those in cuda.h, except that strides need not grow: the driver accepts that.
CUresult Encode(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                CUtensorMapFloatOOBfill fill) {
  const auto refuse = [](const char* why) { return Refuse(CUDA_ERROR_INVALID_VALUE, why); };
  if (rank < 1 || rank > 5) return refuse("a tensor map has 1 to 5 dimensions");
  if (rank > TensorMap::kMaxRank || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ||
      std::any_of(steps, steps + rank, [](cuuint32_t step) { return step != 1; })) {
    Fail("this kind of tensor map is not emulated");
  }
  if (Address(result) % 64 != 0 || data == nullptr || Address(data) % kChunk != 0) {
    return refuse("a tensor map is aligned to 64 bytes, and its data to 16");
  }
  TensorMap map = {.data = static_cast<char*>(data),
                   .rank = static_cast<int>(rank),
                   .element_bytes = ElementBytes(type),
                   .swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle,
                   .sizes = {1, 1, 1},
                   .strides = {1, 0, 0},
                   .box = {1, 1, 1}};
  for (size_t i = 0; i < rank; ++i) {
    if (sizes[i] - 1 >= 1ULL << 32) return refuse("a tensor's sizes go from 1 to 2^32");
    if (box[i] - 1 >= 256) return refuse("a box's sizes go from 1 to 256");
    if (i > 0 && (strides[i - 1] % kChunk != 0 || strides[i - 1] >= 1ULL << 40)) {
      return refuse("a tensor's strides are multiples of 16 bytes, below 2^40");
    }
    const int unit = i == 0 ? map.element_bytes : 1;
    map.sizes[i] = static_cast<int64_t>(sizes[i]) * unit;
    map.box[i] = static_cast<int>(box[i]) * unit;
    if (i > 0) map.strides[i] = static_cast<int64_t>(strides[i - 1]);
  }
  if (map.box[0] % kChunk != 0) return refuse("a box's rows are multiples of 16 bytes");
  if (map.swizzle_bytes > 0 && map.box[0] > map.swizzle_bytes) {
    return refuse("a box's rows are longer than its swizzle");
  }
  if (map.box[0] < map.swizzle_bytes) Fail("rows shorter than their swizzle are not emulated");
  const EncodedMap encoded = {EncodedMap::kMark, map};
  *result = {};
  std::memcpy(result, &encoded, sizeof encoded);
  return CUDA_SUCCESS;
}

BoxCopy MakeCopy(const void* shared, const CUtensorMap& map, std::initializer_list<int> corner) {
  RequireHopper();
  EncodedMap encoded;
  std::memcpy(&encoded, &map, sizeof encoded);
  if (encoded.mark != EncodedMap::kMark) FailInKernel("a tensor map was never encoded");
  if (encoded.map.rank != std::ssize(corner)) FailInKernel("a copy's rank is not its map's");
  BoxCopy copy = {encoded.map, {}, static_cast<char*>(const_cast<void*>(shared)), nullptr};
  std::ranges::copy(corner, copy.corner.begin());
  copy.corner[0] *= copy.map.element_bytes;
  if (copy.corner[0] % kChunk != 0) FailInKernel("a box does not start at a multiple of 16 bytes");
  CheckShared(shared, copy.map.BoxBytes(), kBoxAlignment);
  return copy;
}

// Calls `visit` with the two addresses of each 16 bytes of the box, and how many of them lie inside
// the tensor.
template <class Visit>
void ForEachChunk(const BoxCopy& copy, Visit visit) {
  const TensorMap& map = copy.map;
  const uintptr_t swizzled_bits = std::max(map.swizzle_bytes - 16, 0);
  uintptr_t shared = Address(copy.shared);
  for (int64_t z = copy.corner[2]; z < copy.corner[2] + map.box[2]; ++z) {
    for (int64_t y = copy.corner[1]; y < copy.corner[1] + map.box[1]; ++y) {
      const bool inside = y >= 0 && y < map.sizes[1] && z >= 0 && z < map.sizes[2];
      char* row = map.data + y * map.strides[1] + z * map.strides[2];
      const int64_t end = copy.corner[0] + map.box[0];
      for (int64_t x = copy.corner[0]; x < end; x += kChunk, shared += kChunk) {
        visit(reinterpret_cast<char*>(shared ^ (shared >> 3 & swizzled_bits)), row + x,
              inside && x >= 0 ? std::clamp<int64_t>(map.sizes[0] - x, 0, kChunk) : 0);
      }
    }
  }
}

void Land(Cluster& cluster, const BoxCopy& load) {
  ForEachChunk(load, [](char* shared, const char* global, size_t inside) {
    if (inside == kChunk) {
      std::memcpy(shared, global, kChunk);
    } else {
      std::memset(shared, 0, kChunk);
      std::memcpy(shared, global, inside);
    }
  });
  CompleteBytes(cluster, load.barrier, load.map.BoxBytes());
}

// As measured on an H100, a row's last 16 bytes are written whole.
void Store(const BoxCopy& store) {
  ForEachChunk(store, [](const char* shared, char* global, size_t inside) {
    if (inside > 0) std::memcpy(global, shared, kChunk);
  });
}

void StartLoad(const BoxCopy& load) {
  CheckInitialised(load.barrier);
  std::memset(load.shared, kPoison, load.map.BoxBytes());
  running_cluster->loads.push_back(load);
}

}  // namespace

const decltype(&cuTensorMapEncodeTiled) kEncodeTensorMap = Encode;

void StartBoxLoad(void* shared, const CUtensorMap& map, std::initializer_list<int> corner,
                  uint64_t* barrier, int blocks) {
  BoxCopy load = MakeCopy(shared, map, corner);
  CheckMbarrier(barrier);
  if (blocks == kOwnBlock) blocks = 1 << RunningBlock().rank;
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) == 0) continue;
    load.shared = static_cast<char*>(InBlock(rank, shared));
    load.barrier = static_cast<uint64_t*>(InBlock(rank, barrier));
    StartLoad(load);
  }
}

void StartBoxStore(const void* shared, const CUtensorMap& map, std::initializer_list<int> corner) {
  if (std::min(corner) < 0) FailInKernel("a stored box starts before its tensor");
  running_thread->stores.Add(MakeCopy(shared, map, corner));
}

void CommitStoreGroup() { running_thread->stores.Commit(); }

void FinishStoreGroups(int keep) {
  Groups<BoxCopy>& stores = running_thread->stores;
  std::ranges::for_each(std::span(stores.pending()).first(stores.Due(keep)), Store);
  stores.Retire(keep);
}

bool LandAwaitedLoad() {
  Cluster& cluster = *running_cluster;
  if (cluster.loads.empty()) return false;
  for (const int index : SeededOrder(cluster.loads.size())) {
    const auto load = cluster.loads.begin() + index;
    if (!cluster.IsAwaited(load->barrier)) continue;
    Land(cluster, *load);
    cluster.loads.erase(load);
    return true;
  }
  return false;
}

void FinishBoxCopies(Cluster& cluster) {
  for (const BoxCopy& load : cluster.loads) Land(cluster, load);
  cluster.loads.clear();
  // The stores stay pending, and are repeated at their wait.
  for (const Warp* warp : cluster.order) {
    for (const Thread& thread : warp->threads)
      std::ranges::for_each(thread.stores.pending(), Store);
  }
}

}  // namespace longleaf::emulator
