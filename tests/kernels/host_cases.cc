// The back ends that any machine can test.
#include "base/status.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/backends.h"

#ifdef LONGLEAF_EMULATED
#include "kernels/cuda/cuda_backend.h"
#include "tests/emulator/emulator.h"
#endif

namespace longleaf {

std::vector<BackendCase> CpuCases() {
  std::vector<BackendCase> cases;
  for (const std::string& path : CpuKernelPaths()) {
    std::string name = path;
    std::erase_if(name, [](char c) { return std::isalnum(c) == 0; });
    for (const DType type : {DType::kBF16, DType::kF32}) {
      for (const int threads : {1, 3}) {
        cases.push_back({Cat("cpu_", name, type == DType::kF32 ? "_f32_" : "_bf16_", threads),
                         CreateCpuBackend,
                         {.type = type, .threads = threads, .cpu_kernels = path}});
      }
    }
  }
  return cases;
}

#ifdef LONGLEAF_EMULATED

std::vector<BackendCase> CudaCases() {
  const auto emulate = [](const char* name, bool exact, int seed, int capability,
                          int multiprocessors) {
    emulator::Settings settings = emulator::CurrentSettings();
    settings.seed += seed;
    settings.memory_mib = 16 << 10;  // Room for offsets past 2^31. Only touched pages cost memory.
    settings.capability = capability;
    settings.multiprocessors = multiprocessors;
    // By name, so that a wrong Hopper kernel fails its tests and does not fall back.
    const CudaKernels kernels = capability == 90 ? CudaKernels::kHopper : CudaKernels::kAuto;
    return BackendCase{
        name, CreateCudaBackend, {.exact = exact, .cuda_kernels = kernels}, [settings] {
          return std::make_shared<emulator::ScopedSettings>(settings);
        }};
  };
  // Between them: both extreme orders and a random one, few and many multiprocessors, and the most
  // and the least shared memory.
  return {emulate("cuda_sm80", false, 0, 80, 4), emulate("cuda_sm90_exact", true, 1, 90, 2),
          emulate("cuda_sm89_exact", true, 2, 89, 24)};
}

#else

std::vector<BackendCase> CudaCases() { return {}; }

#endif

}  // namespace longleaf
