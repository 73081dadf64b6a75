#pragma once

#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>

#include <atomic>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "worker/engine/stats.h"

namespace longleaf {

class Engine;

// One group's figures, over all the engines that it has had. Any thread may call.
class GroupMetrics {
 public:
  // A follower has no engine, and reports only its readiness.
  explicit GroupMetrics(bool leads);

  void SetReady(bool ready) { ready_ = ready; }
  // The engine is read at each scrape, until Detach adds its totals to those of its forerunners.
  void Attach(const Engine& engine);
  void Detach();

  void ObserveStep(double seconds) { step_seconds_.Observe(seconds); }
  void ObserveQueueTime(double seconds) { queue_seconds_.Observe(seconds); }
  void ObserveGrammarWait(double seconds) { grammar_seconds_.Observe(seconds); }

  // With no prefix and no group label.
  std::vector<prometheus::MetricFamily> Collect() const;

 private:
  const bool leads_;
  std::atomic<bool> ready_ = false;
  prometheus::Histogram step_seconds_;
  prometheus::Histogram queue_seconds_;
  prometheus::Histogram grammar_seconds_;

  mutable absl::Mutex mutex_;
  const Engine* engine_ = nullptr;
  EngineStats earlier_;  // Only the totals.
  int formations_ = 0;
};

}  // namespace longleaf
