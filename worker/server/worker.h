// A process's share of a group: its ranks, its gRPC server, and the loop that forms the group
// again after each failure.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/channel.h"
#include "worker/grammar/compiler.h"
#include "worker/options.h"

namespace longleaf {

class WorkerMetrics;

// For the standard gRPC health service. The empty name means readiness too.
inline constexpr char kLivenessService[] = "liveness";
inline constexpr char kReadinessService[] = "readiness";

struct MemberOptions {
  // The one rank that this process runs. Without it, all ranks run here as threads, and rank r
  // takes GPU `WorkerOptions::gpu + r`.
  std::optional<int> rank;
  std::string leader;  // host:port of rank 0, for the other ranks.
  std::string listen;  // host:port. Empty for no port.
  TlsOptions tls;      // Mutual: of the port, and towards the leader.

  // How long streams may go on after Drain, before they are handed over.
  absl::Duration drain_grace = absl::Seconds(20);
  // How long a group that has once formed may stay broken before this process gives up.
  absl::Duration reform_timeout = absl::Minutes(10);
  // How long the engine may show no sign of life while it has work, before its group is aborted.
  // Each layer of a pass is one. Zero is for ever.
  absl::Duration step_timeout = absl::Minutes(5);
  // How long a step may go on after its group was aborted. Then the process exits with status 1,
  // since a thread that is stuck cannot be ended in any other way.
  absl::Duration abort_timeout = absl::Minutes(2);

  // Called when the first grammar comes. With it, the program must honour kTrialArgument.
  TokenReader read_tokens;

  WorkerMetrics* metrics = nullptr;  // Outlives the worker.
  std::string group = "0";           // Labels its metrics and logs.
};

// Any thread may call.
class Worker {
 public:
  // Returns once the port answers. Loading and forming go on in the background, and Wait reports
  // their errors.
  static absl::StatusOr<std::unique_ptr<Worker>> Start(const WorkerOptions& options,
                                                       const MemberOptions& member);
  // Ends open streams at once, with UNAVAILABLE. Waits for a model that is still loading.
  ~Worker();

  // Waits until the group has first formed, or returns why the worker ended before that.
  absl::Status WaitUntilReady();
  // Waits until the worker has ended: OK after a drain, and otherwise the reason for which the
  // process should exit.
  absl::Status Wait();
  // Turns unready, and ends once the streams have finished or been handed over. A follower drains
  // its whole group. Returns at once; not for a signal handler.
  void Drain();

  // OK when the group could serve a request, and otherwise UNAVAILABLE with the reason.
  absl::Status readiness() const;
  // Reaches the Worker service of proto/worker.proto without a port.
  std::shared_ptr<grpc::Channel> channel() const;
  int port() const;

 private:
  struct Parts;
  explicit Worker(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace longleaf
