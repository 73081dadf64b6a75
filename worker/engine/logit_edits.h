#pragma once

#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/sampling.h"
#include "worker/engine/request.h"

namespace longleaf {

// Turns a sequence's biases, penalties and banned stop tokens into edits of one row's logits.
class LogitEdits {
 public:
  // The request outlives this.
  explicit LogitEdits(const Request& request);

  void AddOutput(int32_t token);
  // Appends the edits for the token after the output so far and then `path`, a draft's tokens.
  void Write(std::span<const int32_t> path, std::vector<LogitEdit>& edits);

 private:
  struct History {
    float bias = 0;
    int outputs = 0;
    bool in_prompt = false;
    bool stops = false;
  };

  void Count(int32_t token, int change);

  const Request& request_;
  bool penalises_;
  int outputs_ = 0;
  absl::flat_hash_map<int32_t, History> tokens_;
};

}  // namespace longleaf
