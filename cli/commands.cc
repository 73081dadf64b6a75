#include "cli/commands.h"

#include <sys/resource.h>

#include "cli/signals.h"
#include "proto/channel.h"
#include "worker/grammar/trial.h"

namespace longleaf::cli {
namespace {

// The usual soft limit of 1024 is less than a server's connections.
void AllowAllDescriptors() {
  rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

int Main(int argc, const char* const* argv) {
  if (argc > 1 && std::string_view(argv[argc - 1]) == kTrialArgument) return RunTrials();
  WatchSignals();
  AllowAllDescriptors();
  RouteGrpcLogs();
  const Command root{
      .name = "longleaf",
      .summary = "Serves language models from CPUs and GPUs, over gRPC and OpenAI's HTTP API.",
      .notes = "Start with `longleaf run`. `longleaf COMMAND --help` has flags and examples.",
      .subcommands = {RunCommand(), ServeCommand(), CoordinatorCommand(), WorkerCommand(),
                      StatusCommand(), ContextCommand(), BenchCommand(), PlanCommand()}};
  return RunCommandLine(root, argc, argv);
}

}  // namespace longleaf::cli
