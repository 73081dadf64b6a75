// Reaches the stand-ins as the product does, by dlopen and dlsym.
#include <cublasLt.h>
#include <dlfcn.h>
#include <nccl.h>

#include <cmath>
#include <functional>
#include <random>
#include <thread>

#include "tests/emulator/checks/support.h"

#define LOADED(library, name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen(library, RTLD_NOW), #name))
#define LT(name) LOADED(("libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR)).c_str(), name)
#define NCCL(name) LOADED("libnccl.so.2", name)

namespace longleaf::emulator {
namespace {

constexpr int kOutputs = 24;
constexpr int kDepth = 100;

struct Linear {
  Linear() : weights(kOutputs * kDepth), inputs(8 * kDepth), bias(kOutputs) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::uniform_int_distribution exponent(-12, 0);
    // Sums of bf16 products are exact in float32 unless their sizes differ widely.
    for (__nv_bfloat16& value : weights) value = std::ldexp(normal(random), exponent(random));
    for (__nv_bfloat16& value : inputs) value = normal(random);
    for (float& value : bias) value = normal(random);
  }

  // y = x W^T + bias, all row-major.
  cublasStatus_t Run(int rows, std::vector<float>& y, int input_offset = 0) const {
    const DeviceArray w(weights), x(inputs);
    const DeviceArray b(bias);
    const DeviceArray<float> out(rows * kOutputs);
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDesc_t op = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatrixLayout_t lw = nullptr, lx = nullptr, ly = nullptr;
    LT(cublasLtCreate)(&handle);
    LT(cublasLtMatmulPreferenceCreate)(&preference);
    LT(cublasLtMatmulDescCreate)(&op, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
      EXPECT_EQ(LT(cublasLtMatmulDescSetAttribute)(op, name, &value, sizeof value), 0);
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, b.data());
    LT(cublasLtMatrixLayoutCreate)(&lw, CUDA_R_16BF, kDepth, kOutputs, kDepth);
    LT(cublasLtMatrixLayoutCreate)(&lx, CUDA_R_16BF, kDepth, rows, kDepth);
    LT(cublasLtMatrixLayoutCreate)(&ly, CUDA_R_32F, kOutputs, rows, kOutputs);
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    LT(cublasLtMatmulAlgoGetHeuristic)(handle, op, lw, lx, ly, ly, preference, 1, &best, &found);
    EXPECT_EQ(found, 1);
    const float one = 1, zero = 0;
    const cublasStatus_t status =
        LT(cublasLtMatmul)(handle, op, &one, w.data(), lw, x.data() + input_offset, lx, &zero,
                           out.data(), ly, out.data(), ly, &best.algo, nullptr, 0, nullptr);
    y = out.Read();
    return status;
  }

  std::vector<__nv_bfloat16> weights, inputs;
  std::vector<float> bias;
};

TEST(EmulatedCublasLt, MatchesFloat64ButRoundsByRowCount) {
  const Linear linear;
  std::vector<float> batch, alone;
  ASSERT_EQ(linear.Run(8, batch), CUBLAS_STATUS_SUCCESS);
  for (int i = 0; i < 8 * kOutputs; ++i) {
    double sum = linear.bias[i % kOutputs];
    for (int k = 0; k < kDepth; ++k) {
      sum += double{__bfloat162float(linear.inputs[i / kOutputs * kDepth + k])} *
             __bfloat162float(linear.weights[i % kOutputs * kDepth + k]);
    }
    EXPECT_NEAR(batch[i], sum, 1e-4);
  }
  ASSERT_EQ(linear.Run(1, alone), CUBLAS_STATUS_SUCCESS);
  batch.resize(kOutputs);
  EXPECT_NE(alone, batch);
}

TEST(EmulatedCublasLt, RefusesOverrunsAndBrokenAlignmentPromises) {
  std::vector<float> y;
  EXPECT_EQ(Linear().Run(9, y), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(Linear().Run(1, y, /*input_offset=*/1), CUBLAS_STATUS_NOT_SUPPORTED);
}

ncclResult_t Settle(ncclComm_t comm, ncclResult_t state) {
  while (state == ncclInProgress) NCCL(ncclCommGetAsyncError)(comm, &state);
  return state;
}

ncclUniqueId NewId() {
  ncclUniqueId id;
  EXPECT_EQ(NCCL(ncclGetUniqueId)(&id), ncclSuccess);
  return id;
}

ncclComm_t StartJoining(const ncclUniqueId& id, int rank, int size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  EXPECT_EQ(NCCL(ncclCommInitRankConfig)(&comm, size, id, rank, &config), ncclInProgress);
  return comm;
}

void OnRanks(int size, const std::function<void(int, ncclComm_t)>& body) {
  const ncclUniqueId id = NewId();
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      EXPECT_CUDA(cudaSetDevice(rank));
      ncclComm_t comm = StartJoining(id, rank, size);
      ASSERT_EQ(Settle(comm, ncclInProgress), ncclSuccess);
      body(rank, comm);
      EXPECT_EQ(Settle(comm, NCCL(ncclCommFinalize)(comm)), ncclSuccess);
      EXPECT_EQ(NCCL(ncclCommDestroy)(comm), ncclSuccess);
    });
  }
}

ncclResult_t AllReduce(ncclComm_t comm, float* data, size_t count, cudaStream_t stream = nullptr) {
  return Settle(comm, NCCL(ncclAllReduce)(data, data, count, ncclFloat32, ncclSum, comm, stream));
}

TEST(EmulatedNccl, GroupsAndGraphsOnFourRanks) {
  for (const int seed : kSeeds) {
    const ScopedSettings settings({.seed = seed});
    OnRanks(4, [](int rank, ncclComm_t comm) {
      const DeviceArray all(std::vector<float>(4, static_cast<float>(rank + 1)));
      const DeviceArray one(std::vector<int>{rank});
      const TestStream stream;
      NCCL(ncclGroupStart)();
      NCCL(ncclAllGather)(all.data() + rank, all.data(), 1, ncclFloat32, comm, stream.handle);
      NCCL(ncclBroadcast)(one.data(), one.data(), 1, ncclInt32, 2, comm, stream.handle);
      EXPECT_EQ(Settle(comm, NCCL(ncclGroupEnd)()), ncclSuccess);
      stream.BeginCapture();
      EXPECT_EQ(AllReduce(comm, all.data(), 4, stream.handle), ncclSuccess);
      cudaGraphExec_t graph = stream.Instantiate();
      for (int i = 0; i < 2; ++i) EXPECT_CUDA(cudaGraphLaunch(graph, stream.handle));
      while (cudaStreamQuery(stream.handle) == cudaErrorNotReady) continue;
      EXPECT_CUDA(cudaGraphExecDestroy(graph));
      EXPECT_EQ(all.Read(), (std::vector<float>{16, 32, 48, 64}));
      EXPECT_EQ(one.Read()[0], 2);
    });
  }
}

void ReduceCounts(const std::vector<size_t>& counts) {
  OnRanks(2, [&](int rank, ncclComm_t comm) {
    const DeviceArray<float> data({1, 1});
    if (counts[rank] > 0) AllReduce(comm, data.data(), counts[rank]);
    EXPECT_EQ(data.Read()[0], counts[rank] > 0 ? 2 : 1);
  });
}

TEST(EmulatedNcclDeathTest, MismatchedAndSkippedCollectives) {
  ReduceCounts({2, 2});
  EXPECT_DEATH(ReduceCounts({1, 2}), "mismatched collectives");
  const ScopedSettings impatient({.hang_ms = 200});
  EXPECT_DEATH(ReduceCounts({2, 0}), "deadlock");
}

TEST(EmulatedNccl, AnAbsentPeerLeavesInitInProgress) {
  ncclComm_t comm = StartJoining(NewId(), 0, 2);
  ncclResult_t state = ncclSuccess;
  for (int i = 0; i < 10; ++i) NCCL(ncclCommGetAsyncError)(comm, &state);
  EXPECT_EQ(state, ncclInProgress);
  const DeviceArray<float> data(1);
  EXPECT_EQ(AllReduce(comm, data.data(), 1), ncclInvalidArgument);
  EXPECT_EQ(NCCL(ncclCommAbort)(comm), ncclSuccess);
}

TEST(EmulatedNccl, RefusesTwoRanksOnOneDevice) {
  const ncclUniqueId id = NewId();
  for (ncclComm_t comm : {StartJoining(id, 0, 2), StartJoining(id, 1, 2)}) {
    EXPECT_EQ(Settle(comm, ncclInProgress), ncclInvalidUsage);
    EXPECT_EQ(NCCL(ncclCommAbort)(comm), ncclSuccess);
  }
}

TEST(EmulatedNcclDeathTest, AbortFreesAStuckStreamOnceItsGraphsAreGone) {
  const ncclUniqueId id = NewId();
  EXPECT_CUDA(cudaSetDevice(1));
  ncclComm_t peer = StartJoining(id, 1, 2);
  EXPECT_CUDA(cudaSetDevice(0));
  ncclComm_t comm = StartJoining(id, 0, 2);
  ASSERT_EQ(Settle(comm, ncclInProgress), ncclSuccess);
  EXPECT_EQ(NCCL(ncclCommAbort)(peer), ncclSuccess);
  const DeviceArray<float> data(1);
  const TestStream stream;
  stream.BeginCapture();
  EXPECT_EQ(AllReduce(comm, data.data(), 1, stream.handle), ncclSuccess);
  cudaGraphExec_t graph = stream.Instantiate();
  EXPECT_CUDA(cudaGraphLaunch(graph, stream.handle));
  for (int i = 0; i < 10; ++i) EXPECT_EQ(cudaStreamQuery(stream.handle), cudaErrorNotReady);
  EXPECT_DEATH(NCCL(ncclCommAbort)(comm), "while a graph that captured it lives");
  EXPECT_CUDA(cudaGraphExecDestroy(graph));
  EXPECT_EQ(NCCL(ncclCommAbort)(comm), ncclSuccess);
  EXPECT_CUDA(cudaStreamSynchronize(stream.handle));
}

}  // namespace
}  // namespace longleaf::emulator
