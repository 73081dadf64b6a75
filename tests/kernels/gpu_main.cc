// The op suite on real GPUs.
#include <iostream>

#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/backends.h"

namespace longleaf {

std::vector<BackendCase> CpuCases() { return {}; }

std::vector<BackendCase> CudaCases() {
  return {{"gpu_exact", CreateCudaBackend, {}},
          {"gpu_portable_exact", CreateCudaBackend, {.cuda_kernels = CudaKernels::kPortable}},
          {"gpu_library", CreateCudaBackend, {.exact = false}}};
}

}  // namespace longleaf

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  if (const absl::Status status = longleaf::CountCudaDevices().status(); !status.ok()) {
    std::cout << "DID NOT RUN: " << status.message() << '\n';
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}
