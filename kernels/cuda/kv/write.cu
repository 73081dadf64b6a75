#include "kernels/cuda/kv/lanes.cuh"
#include "kernels/cuda/kv/write.h"

namespace longleaf::cuda_kv {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxPairs = 64;

// One thread's channels of a head. Neighbouring lanes hold the rest.
struct Channels {
  float at[kChunk];
};

struct RotationSmem {
  float channels[kChunk][kThreads];
  float2 turns[kMaxPairs];
};

__device__ __forceinline__ Channels LoadChannels(const float* first) {
  const float4 a = reinterpret_cast<const float4*>(first)[0];
  const float4 b = reinterpret_cast<const float4*>(first)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ __forceinline__ uint4 Narrow(const Channels& x) {
  return {Pack(x.at[0], x.at[1]), Pack(x.at[2], x.at[3]), Pack(x.at[4], x.at[5]),
          Pack(x.at[6], x.at[7])};
}

__device__ __forceinline__ Channels Widen(uint4 x) {
  return {{Low(x.x), High(x.x), Low(x.y), High(x.y), Low(x.z), High(x.z), Low(x.w), High(x.w)}};
}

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
__device__ __forceinline__ Channels Rotate(const Channels& x, int chunk, const float2* turns,
                                           int pairs) {
  auto& channels = Smem<RotationSmem>().channels;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) channels[i][Thread()] = x.at[i];
  __syncwarp();
  Channels rotated = x;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int channel = chunk * kChunk + i;
    if (channel >= 2 * pairs) continue;
    const bool first_half = channel < pairs;
    const int partner = first_half ? channel + pairs : channel - pairs;
    const float2 turn = turns[min(channel, partner)];
    rotated.at[i] = __fmaf_rn(channels[partner % kChunk][Thread() - chunk + partner / kChunk],
                              first_half ? -turn.y : turn.y, __fmul_rn(x.at[i], turn.x));
  }
  __syncwarp();
  return rotated;
}

// By a whole warp.
__device__ __forceinline__ Channels Normalise(Channels x, const float* gain, int head_size,
                                              float epsilon) {
  float squares = 0;
#pragma unroll
  for (const float value : x.at) squares = __fmaf_rn(value, value, squares);
  const float scale =
      rsqrtf(SumOverLanes(squares, head_size / kChunk) / static_cast<float>(head_size) + epsilon);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) x.at[i] = x.at[i] * scale * gain[i];
  return x;
}

__device__ __forceinline__ float2* TurnsOf(const AttentionRule& rule, const Rotation& rotation,
                                           int row, int turning) {
  return rotation.turns + (row * Turn::Count(rule) + turning) * rotation.pairs;
}

__global__ void TurnsKernel(AttentionRule rule, Rotation rotation, Batch batch) {
  const int row = static_cast<int>(blockIdx.x);
  const int turning = static_cast<int>(blockIdx.y);
  if (Thread() >= rotation.pairs) return;
  TurnsOf(rule, rotation, row, turning)[Thread()] =
      Angle(rule, rotation, turning, batch.rows[row].position);
}

// A thread takes one chunk of one row's queries, keys or values. All go through the same warp-wide
// steps, since a warp may hold heads of each kind.
__global__ void __launch_bounds__(kThreads)
    WriteKernel(Store store, Rotation rotation, Batch batch, AttentionLayer layer, Tensor qkv) {
  const int row_index = static_cast<int>(blockIdx.x);
  const Row row = batch.rows[row_index];
  if (row.segment < 0) return;
  const int column = (static_cast<int>(blockIdx.y) * kThreads + Thread()) * kChunk;
  const int head = column / store.head_size;
  const int channel = column % store.head_size;
  const int key_head = head - layer.heads * store.group_heads;
  const int value_head = key_head - layer.heads;
  const bool inside = value_head < layer.heads;
  const bool is_query = key_head < 0;

  const Channels loaded = inside ? LoadChannels(qkv.Row<float>(row_index) + column) : Channels{};
  Channels x = loaded;
  if (layer.query_gain != nullptr) {
    x = Normalise(x, (is_query ? layer.query_gain : layer.key_gain) + channel, store.head_size,
                  layer.epsilon);
  }
  const auto rotated = [&](Turning turning) {
    return Narrow(Rotate(x, channel / kChunk, TurnsOf(store.rule, rotation, row_index, turning),
                         rotation.pairs));
  };
  uint4 far = {};
  if (store.rule.moves_far_keys()) {
    far = rotated(is_query ? kFarQueryTurn : kFarKeyTurn);
    if (!is_query) x = Widen(far);
  }
  const uint4 near = rotated(store.rule.moves_far_keys() && !is_query ? kWindowKeyTurn : kNearTurn);

  if (is_query) {
    const int group = head / store.group_heads;
    const int at =
        (row_index * store.group_heads + head % store.group_heads) * store.head_size + channel;
    ChunkAt(store.NearQueries(layer.first_slice, group) + at) = near;
    if (store.rule.moves_far_keys()) ChunkAt(store.FarQueries(layer.first_slice, group) + at) = far;
    return;
  }
  const Segment& segment = batch.segments[row.segment];
  if (!inside || row.slot < segment.stored) return;
  const int64_t at = store.Offset(batch.pages + segment.first_entry, row.slot) + channel;
  if (value_head >= 0) {
    ChunkAt(store.Values(layer.first_slice + value_head) + at) = Narrow(loaded);
    return;
  }
  ChunkAt(store.NearKeys(layer.first_slice + key_head) + at) = near;
  if (store.rule.moves_far_keys()) ChunkAt(store.FarKeys(layer.first_slice + key_head) + at) = far;
}

// A block takes one token of the page, in every slice.
__global__ void __launch_bounds__(kThreads)
    RebuildKernel(Store store, Rotation rotation, int place, int first_position) {
  const int token = static_cast<int>(blockIdx.x);
  float2* turns = Smem<RotationSmem>().turns;
  if (Thread() < rotation.pairs) {
    turns[Thread()] = Angle(store.rule, rotation, kWindowKeyTurn, first_position + token);
  }
  __syncthreads();
  const int chunks = store.head_size / kChunk;
  const int chunk = Thread() % chunks;
  const int64_t at = place * store.DevicePageSize() + token * store.head_size + chunk * kChunk;
  for (int first = 0; first < store.slices; first += kThreads / chunks) {
    const int slice = first + Thread() / chunks;
    const Channels key = Widen(ChunkAt(store.FarKeys(min(slice, store.slices - 1)) + at));
    const uint4 rotated = Narrow(Rotate(key, chunk, turns, rotation.pairs));
    if (slice < store.slices) ChunkAt(store.NearKeys(slice) + at) = rotated;
  }
}

}  // namespace

cudaError_t ComputeTurns(Queue queue, const Store& store, const Rotation& rotation,
                         const Batch& batch) {
  const dim3 grid = Grid(batch.row_count, Turn::Count(store.rule));
  return Launch(TurnsKernel, {grid, kMaxPairs, 0, queue.stream}, store.rule, rotation, batch);
}

cudaError_t WriteRows(Queue queue, const Store& store, const Rotation& rotation, const Batch& batch,
                      const AttentionLayer& layer, Tensor qkv) {
  const int chunks = layer.heads * (store.group_heads + 2) * store.head_size / kChunk;
  const dim3 grid = Grid(batch.row_count, CeilDiv(chunks, kThreads));
  return Launch(WriteKernel, {grid, kThreads, sizeof(RotationSmem), queue.stream}, store, rotation,
                batch, layer, qkv);
}

cudaError_t RebuildNearKeys(Queue queue, const Store& store, const Rotation& rotation, int place,
                            int first_position) {
  return Launch(RebuildKernel,
                {Grid(store.rule.block), kThreads, sizeof(RotationSmem), queue.stream}, store,
                rotation, place, first_position);
}

}  // namespace longleaf::cuda_kv
