// The op suite's Hopper has so few multiprocessors that blocks are seldom idle, and a prompt's
// splits seldom spread.
#include "kernels/cuda/cuda_backend.h"
#include "tests/emulator/emulator.h"
#include "tests/kernels/attention_edge_rig.h"

namespace longleaf {
namespace {

BackendCase LargerHopper() {
  emulator::Settings settings = emulator::CurrentSettings();
  settings.seed += 2;
  settings.memory_mib = 16 << 10;
  settings.capability = 90;
  settings.multiprocessors = 7;
  return {"cuda_sm90", CreateCudaBackend, {.cuda_kernels = CudaKernels::kPortable}, [settings] {
            return std::make_shared<emulator::ScopedSettings>(settings);
          }};
}

INSTANTIATE_TEST_SUITE_P(Emulated, KernelSetsTest, testing::Values(LargerHopper()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace longleaf
