// The engine-side metrics of the groups in one process.
#pragma once

#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace longleaf {

class GroupMetrics;

// Every series has a `group` label. Any thread may call.
class WorkerMetrics : public prometheus::Collectable {
 public:
  // `prefix` starts every name, such as "longleaf_" or "vllm:".
  explicit WorkerMetrics(std::string prefix) : prefix_(std::move(prefix)) {}

  std::vector<prometheus::MetricFamily> Collect() const override;

  // Worker::Start calls this.
  void Add(std::string group, std::shared_ptr<const GroupMetrics> metrics);

 private:
  const std::string prefix_;
  mutable absl::Mutex mutex_;
  std::vector<std::pair<std::string, std::shared_ptr<const GroupMetrics>>> groups_;
};

}  // namespace longleaf
