// Measures the machine's read bandwidth and arithmetic peak, and prints them as JSON.
//
//   machine_limits THREADS
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "kernels/cpu/machine.h"
#include "kernels/cpu/thread_pool.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace longleaf {
namespace {

#ifdef __AVX512F__
using Vector = float __attribute__((vector_size(64)));
#else
using Vector = float __attribute__((vector_size(32)));
#endif
constexpr int kLanes = sizeof(Vector) / sizeof(float);

// Keeps a result alive without using it.
void Consume(Vector value) { [[maybe_unused]] volatile Vector sink = value; }

// Several streams at once draw more from the memory than one does, so the best count is kept.
void Read(const Vector* data, int64_t count, int streams) {
  Vector sums[2] = {};
  const int64_t length = count / streams;
  for (int64_t i = 0; i < length; i += 2) {
    for (int stream = 0; stream < streams; ++stream) {
      sums[0] += data[stream * length + i];
      sums[1] += data[stream * length + i + 1];
    }
  }
  Consume(sums[0] + sums[1]);
}

// Returns the operations done, with the widest multiply-add that bf16 weights can use.
double Compute(float seed) {
  constexpr int kChains = kLanes == 16 ? 24 : 12;
  constexpr int kRounds = 2'000'000;
  const Vector x = Vector{} + seed;
  Vector sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = x * static_cast<float>(i);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
#ifdef __AVX512BF16__
      sum = _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, x), __builtin_bit_cast(__m512bh, x));
#else
      sum = sum * x + x;
#endif
    }
  }
#pragma GCC unroll 24
  for (const Vector sum : sums) Consume(sum);
#ifdef __AVX512BF16__
  return 4.0 * kLanes * kChains * kRounds;
#else
  return 2.0 * kLanes * kChains * kRounds;
#endif
}

double BestSeconds(ThreadPool& pool, ThreadPool::Body body) {
  double best = 1e9;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    pool.ParallelFor(pool.threads(), body);
    best = std::min(
        best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int Measure(int threads) {
  ThreadPool pool(threads);
  constexpr int64_t kBytesEach = 512 << 20;  // Far more than any cache.
  const absl::StatusOr<Buffer> memory = MapMemory(kBytesEach * threads);
  if (!memory.ok()) return EXIT_FAILURE;
  const auto part = [&](int task) { return memory->get() + task * kBytesEach; };
  pool.ParallelFor(threads,
                   [&](int task, int /*thread*/) { std::memset(part(task), 0, kBytesEach); });

  double read = 1e9;
  for (const int streams : {1, 2, 4, 8}) {
    read = std::min(read, BestSeconds(pool, [&](int task, int /*thread*/) {
                      Read(reinterpret_cast<const Vector*>(part(task)), kBytesEach / sizeof(Vector),
                           streams);
                    }));
  }
  const auto seed = static_cast<float>(1 / (1 + read));
  const double compute = BestSeconds(pool, [&](int /*task*/, int /*thread*/) { Compute(seed); });
  std::printf("{\"bytes_per_second\": %.0f, \"flops\": %.0f}\n", 1.0 * kBytesEach * threads / read,
              Compute(seed) * threads / compute);
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace longleaf

int main(int argc, char** argv) {
  return longleaf::Measure(argc > 1 ? std::max(1, std::atoi(argv[1])) : 1);
}
