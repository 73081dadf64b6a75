#pragma once

#include <prometheus/counter.h>
#include <prometheus/family.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>

#include "absl/status/status.h"
#include "proto/longleaf.pb.h"

namespace longleaf {

// What clients see of the service; the workers count what happens inside. Any thread may call.
class CoordinatorMetrics {
 public:
  static absl::Status CheckPrefix(const std::string& prefix);

  // The prefix has passed CheckPrefix. The registry owns the metrics.
  CoordinatorMetrics(prometheus::Registry& registry, const std::string& prefix);

  void CountSuccess(v1::FinishReason reason);
  void CountError(absl::StatusCode code);
  void CountGroups(const v1::Cluster& cluster);

  prometheus::Counter& prompt_tokens;
  prometheus::Counter& generation_tokens;
  prometheus::Counter& migrations;
  prometheus::Counter& context_disk_errors;
  prometheus::Counter& context_damage;
  prometheus::Histogram& time_to_first_token;
  prometheus::Histogram& inter_token_latency;
  prometheus::Histogram& request_latency;

 private:
  prometheus::Family<prometheus::Counter>& successes_;
  prometheus::Family<prometheus::Counter>& errors_;
  prometheus::Family<prometheus::Gauge>& groups_;
};

}  // namespace longleaf
