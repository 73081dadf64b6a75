#include "worker/rank/open_backend.h"

#include "base/log.h"
#include "base/status.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"

namespace longleaf {
namespace {

struct Choice {
  bool cuda = false;
  std::string reason;
};

Choice Choose(const WorkerOptions& options) {
  if (options.device != Device::kAuto) return {options.device == Device::kCuda, "asked for"};
  if (options.type == DType::kF32) return {false, "--dtype f32 runs only on the CPU"};
  const absl::StatusOr<int> gpus = CountCudaDevices();
  if (!gpus.ok()) return {false, Cat(gpus.status().message())};
  return {true, Cat("found ", *gpus, *gpus == 1 ? " GPU" : " GPUs")};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const WorkerOptions& options) {
  const BackendOptions wanted{.type = options.type,
                              .threads = options.threads,
                              .cpu_kernels = options.cpu_kernels,
                              .device = options.gpu,
                              .exact = options.exact,
                              .graphs = options.graphs,
                              .cuda_kernels = options.cuda_kernels};
  const Choice choice = Choose(options);
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend,
                   choice.cuda ? CreateCudaBackend(wanted) : CreateCpuBackend(wanted));
  Log(Severity::kInfo, "device chosen",
      {{"device", backend->info().name},
       {"kernels", backend->info().kernel_path},
       {"reason", choice.reason}});
  return backend;
}

}  // namespace longleaf
