// One number for all the bytes of a checkpoint's tensors.
#pragma once

#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "worker/model/safetensors.h"

namespace longleaf {

// It follows from the tensors' names, types, shapes and bytes alone, so a copy of a checkpoint has
// the same one, however it is cut into files. It is computed beside the loading, once for all the
// ranks of a process, and remembered on disk until a file changes. Any thread may call.
class WeightsFingerprint {
 public:
  using Tensors = std::map<std::string, StoredTensor>;

  struct Files {
    std::vector<std::shared_ptr<std::byte>> mappings;  // Of the tensors' bytes.
    std::string versions;     // What the file system says of them. Any write changes it.
    bool are_settled = true;  // Or else so new that a write might leave their times as they are.
  };

  static std::shared_ptr<const WeightsFingerprint> Start(const Tensors& tensors, Files files);

  uint64_t Wait() const { return result_.get(); }

 private:
  std::shared_future<uint64_t> result_;
  std::jthread thread_;  // Stops early if nobody is left to wait.
};

}  // namespace longleaf
