// One rank: a device and its shard of the model, which outlive the groups that it joins.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "worker/options.h"
#include "worker/rank/link.h"

namespace longleaf {

// By name, in words that can be shown to a user.
using Settings = std::map<std::string, std::string>;

class Rank {
 public:
  // Checks the options against the model, opens the device and loads the shard.
  static absl::StatusOr<std::unique_ptr<Rank>> Load(const WorkerOptions& options, int index);
  ~Rank();

  // Joins the leader's group and runs its plans, on the calling thread, until the link closes or
  // the group fails. Closes the link and returns the reason. May then be called again.
  absl::Status Follow(Link& leader);
  // Breaks off a step that is waiting for another rank. Any thread may call.
  void Abort(const absl::Status& reason);

  // What the answer depends on: the model, its type and its attention. Groups behind one
  // coordinator must agree on these.
  Settings model_settings() const;
  // Those, and what else the ranks of one group must agree on.
  Settings group_settings() const;
  // Such as "avx512-bf16". Exact groups with equal paths give equal bits.
  std::string kernel_path() const;
  bool exact() const;
  // Names the model settings, the kernel path and the build.
  std::string kv_signature() const;
};

}  // namespace longleaf
