#include "coordinator/metrics.h"

#include <prometheus/check_names.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace longleaf {
namespace {

prometheus::Family<prometheus::Counter>& Counters(prometheus::Registry& registry,
                                                  const std::string& name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

// From a GPU's token to a million-token prompt on a CPU.
prometheus::Histogram& Seconds(prometheus::Registry& registry, const std::string& name,
                               const char* help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add(
      {}, prometheus::Histogram::BucketBoundaries{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075,
                                                  0.1,   0.25,   0.5,   1,    2.5,   5,    10,
                                                  20,    40,     80,    160,  640,   2560});
}

// "FINISH_REASON_STOP" gives "stop".
std::string Label(const std::string& enumerator, std::string_view prefix) {
  return absl::AsciiStrToLower(enumerator.substr(prefix.size()));
}

prometheus::Labels ReasonLabel(v1::FinishReason reason) {
  return {{"finished_reason", Label(v1::FinishReason_Name(reason), "FINISH_REASON_")}};
}

}  // namespace

absl::Status CoordinatorMetrics::CheckPrefix(const std::string& prefix) {
  if (prometheus::CheckMetricName(prefix + "groups")) return absl::OkStatus();
  return InvalidArgument(
      "--metrics-prefix takes letters, digits, _ and :, and no digit or __ first");
}

CoordinatorMetrics::CoordinatorMetrics(prometheus::Registry& registry, const std::string& prefix)
    : prompt_tokens(
          Counters(registry, prefix + "prompt_tokens_total", "Prompt tokens read.").Add({})),
      generation_tokens(
          Counters(registry, prefix + "generation_tokens_total", "Tokens generated.").Add({})),
      migrations(Counters(registry, prefix + "request_migrations_total",
                          "Sequences that went on elsewhere after their group was lost.")
                     .Add({})),
      context_disk_errors(Counters(registry, prefix + "context_disk_errors_total",
                                   "Calls that failed because the context folder did.")
                              .Add({})),
      context_damage(Counters(registry, prefix + "context_damaged_reads_total",
                              "Times a context's file was found damaged.")
                         .Add({})),
      time_to_first_token(Seconds(registry, prefix + "time_to_first_token_seconds",
                                  "From a request's arrival to its first token.")),
      inter_token_latency(Seconds(registry, prefix + "inter_token_latency_seconds",
                                  "Between the steps that add to an answer.")),
      request_latency(Seconds(registry, prefix + "e2e_request_latency_seconds",
                              "From a request's arrival to its last token.")),
      successes_(Counters(registry, prefix + "request_success_total", "Answers completed.")),
      errors_(Counters(registry, prefix + "request_errors_total",
                       "Generation requests that failed, by gRPC status code.")),
      groups_(prometheus::BuildGauge()
                  .Name(prefix + "groups")
                  .Help("Groups of workers, by state.")
                  .Register(registry)) {
  for (const auto reason :
       {v1::FINISH_REASON_STOP, v1::FINISH_REASON_LENGTH, v1::FINISH_REASON_TOOL_CALLS}) {
    successes_.Add(ReasonLabel(reason));
  }
  CountGroups({});
}

void CoordinatorMetrics::CountSuccess(v1::FinishReason reason) {
  successes_.Add(ReasonLabel(reason)).Increment();
}

void CoordinatorMetrics::CountError(absl::StatusCode code) {
  errors_.Add({{"code", absl::StatusCodeToString(code)}}).Increment();
}

void CoordinatorMetrics::CountGroups(const v1::Cluster& cluster) {
  for (const auto state : {v1::Group::STATE_READY, v1::Group::STATE_UNREADY,
                           v1::Group::STATE_UNREACHABLE, v1::Group::STATE_REFUSED}) {
    const auto count = std::ranges::count(cluster.groups(), state, &v1::Group::state);
    groups_.Add({{"state", Label(v1::Group::State_Name(state), "STATE_")}})
        .Set(static_cast<double>(count));
  }
}

}  // namespace longleaf
