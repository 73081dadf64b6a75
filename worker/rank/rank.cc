#include "worker/rank/rank.h"

#include <unistd.h>

#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/cpu/machine.h"
#include "worker/rank/footprint.h"
#include "worker/rank/open_backend.h"

namespace longleaf {
namespace {

// Raised by any change to the bytes of a page, or to how the kernels round.
constexpr int kKvRevision = 4;
// A draft model reads only the end of a sequence, so it sets no limit on the context.
constexpr int kDraftContext = 2048;
constexpr int kDraftSequences = 4;  // Of that length; with more, drafts are dropped.

WorkerOptions DraftModelOptions(const WorkerOptions& target) {
  return {.model = target.draft.model,
          .random_weights = target.random_weights,
          .type = target.type,
          .int8 = target.int8,
          .step_tokens = kMaxLogitRows};
}

// The least of each rank's number.
absl::StatusOr<int64_t> Least(const Exchange& exchange, int64_t number) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all, exchange(Cat(number)));
  for (const std::string& text : all) {
    int64_t theirs = 0;
    if (!absl::SimpleAtoi(text, &theirs)) return InvalidArgument("a rank sent a malformed size");
    number = std::min(number, theirs);
  }
  return number;
}

absl::StatusOr<int> RanksOnThisHost(const Exchange& exchange) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  ASSIGN_OR_RETURN(const std::vector<std::string> all, exchange(name.data()));
  return std::max<int>(1, std::ranges::count(all, name.data()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Load(const WorkerOptions& options, int index) {
  if (index < 0 || index >= options.ranks) {
    return InvalidArgument("--rank is ", index, "; it must be below --tp ", options.ranks);
  }
  std::unique_ptr<Rank> rank(new Rank(options, index));
  ASSIGN_OR_RETURN(rank->backend_, OpenBackend(options));
  ASSIGN_OR_RETURN(rank->target_, rank->LoadModel(options, index));
  if (index == 0 && options.draft.kind == DrafterKind::kModel) {
    absl::StatusOr<LoadedModel> draft = rank->LoadModel(DraftModelOptions(options), 0);
    if (!draft.ok()) return Annotate(draft.status(), "--draft");
    rank->draft_ = *std::move(draft);
    int& context = rank->draft_.setup.max_context;
    context = std::min(context, kDraftContext);
  }
  return rank;
}

absl::StatusOr<LoadedModel> Rank::LoadModel(const WorkerOptions& options, int rank) {
  LoadedModel loaded;
  ASSIGN_OR_RETURN(loaded.setup, SettleOptions(options, on_gpu()));
  const Setup& setup = loaded.setup;
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   options.random_weights ? Checkpoint() : Checkpoint::Open(options.model));
  checkpoint.StartFingerprint();
  if (checkpoint.HasOwnHead()) loaded.setup.spec.tied_embeddings = false;
  ASSIGN_OR_RETURN(const int64_t bytes, WeightBytes(setup, checkpoint));
  ASSIGN_OR_RETURN(const int64_t free, backend_->FreeBytes());
  if (bytes > free) {
    return absl::ResourceExhaustedError(
        Cat("the weights need ", bytes >> 20, " MiB on each rank, and ", backend_->info().name,
            " has ", free >> 20, " MiB free; raise --tp or use a smaller model"));
  }
  ASSIGN_OR_RETURN(Weights weights,
                   LoadWeights(setup.spec, checkpoint, *backend_, {rank, setup.ranks, setup.int8}));
  loaded.fingerprint = checkpoint.Fingerprint();
  loaded.setup.FitLongSteps(free - bytes - options.device_kv.value_or(0));
  const int rows = backend_->PadRows(setup.MostRows());
  ASSIGN_OR_RETURN(loaded.model,
                   Model::Create(setup.spec, std::move(weights), *backend_, setup.type, rows,
                                 std::min(rows, backend_->PadRows(kMaxLogitRows))));
  return loaded;
}

absl::StatusOr<std::unique_ptr<RankMembership>> Rank::Join(const Exchange& exchange) {
  auto membership = std::make_unique<RankMembership>();
  ASSIGN_OR_RETURN(membership->group, backend_->Connect({index_, options_.ranks, exchange,
                                                         options_.address, options_.share_memory}));
  SetGroup(membership->group.get());
  membership->abortable = {nullptr, [this](void* /*nothing*/) { SetGroup(nullptr); }};
  if (draft_.model != nullptr) RETURN_IF_ERROR(StartDrafting(*membership));
  ASSIGN_OR_RETURN(const KvBudget budget, AgreeOnBudget(exchange));
  ASSIGN_OR_RETURN(membership->most_rows, Least(exchange, setup().MostRows()));
  ASSIGN_OR_RETURN(membership->memory, PlanMemory(setup(), budget, options_.max_running));
  absl::StatusOr<std::unique_ptr<Runner>> runner = Runner::Create(
      setup(), membership->memory, index_, *target_.model, *backend_, *membership->group);
  if (!runner.ok()) return Annotate(runner.status(), "lower --device-kv or --host-kv");
  membership->runner = *std::move(runner);

  if (draft_.model != nullptr) {
    const int vocabulary = setup().spec.vocabulary;
    const Tensor distributions{membership->distributions.get(), DType::kF32, kMaxLogitRows,
                               vocabulary, RoundUp(vocabulary, 16)};
    membership->runner->ShareDistributions(distributions);
    membership->draft_runner->ShareDistributions(distributions);
  }
  // Nobody is ready until everybody is.
  RETURN_IF_ERROR(exchange("").status());
  return membership;
}

absl::StatusOr<KvBudget> Rank::AgreeOnBudget(const Exchange& exchange) {
  ASSIGN_OR_RETURN(const int neighbours, RanksOnThisHost(exchange));
  ASSIGN_OR_RETURN(const int64_t device, backend_->FreeBytes());
  const KvBudget free{on_gpu() ? device : device / neighbours, AvailableMemory() / neighbours};
  KvBudget budget = ChooseBudget(setup(), options_, free);
  // It is pinned after the rank is ready, when running short would kill it without a word.
  if (on_gpu() && budget.host > free.host) {
    return absl::ResourceExhaustedError(Cat("--host-kv is ", budget.host >> 20,
                                            " MiB, and the host has ", free.host >> 20,
                                            " MiB free for each rank; lower it"));
  }
  ASSIGN_OR_RETURN(budget.device, Least(exchange, budget.device));
  ASSIGN_OR_RETURN(budget.host, Least(exchange, budget.host));
  return budget;
}

absl::Status Rank::StartDrafting(RankMembership& membership) {
  const Setup& setup = draft_.setup;
  KvBudget budget;
  for (const KvShape& shape : setup.LayoutOf(0).shapes) {
    const int pages = CeilDiv(setup.max_context + kMaxTreeNodes, shape.rule.block);
    budget.device += kDraftSequences * pages * (shape.DevicePageBytes() + shape.PageSummaryBytes());
  }
  ASSIGN_OR_RETURN(membership.draft_memory, PlanMemory(setup, budget, options_.max_running));
  ASSIGN_OR_RETURN(membership.draft_group, backend_->Connect({}));
  ASSIGN_OR_RETURN(membership.draft_runner,
                   Runner::Create(setup, membership.draft_memory, 0, *draft_.model, *backend_,
                                  *membership.draft_group));
  const bool residual = options_.draft.verify == Verification::kResidual;
  const int64_t row_bytes = sizeof(float) * RoundUp(target_.setup.spec.vocabulary, 16);
  ASSIGN_OR_RETURN(membership.distributions,
                   backend_->Allocate((residual ? kMaxLogitRows : 1) * row_bytes));
  return absl::OkStatus();
}

absl::Status Rank::Follow(Link& leader) {
  const auto membership = Join(FollowerExchange(leader, options_.ranks));
  const absl::Status reason =
      membership.ok() ? RunPlans(leader, **membership) : membership.status();
  // Before the group is left, which may wait for NCCL.
  leader.Close(reason);
  Abort(reason);
  return reason;
}

absl::Status Rank::RunPlans(Link& leader, RankMembership& membership) const {
  Runner& runner = *membership.runner;
  StepPlan last_pass;
  Ticket last_ticket = runner.Mark();
  const auto step = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::string message, leader.Receive());
    ASSIGN_OR_RETURN(StepPlan plan, DecodePlan(message));
    RETURN_IF_ERROR(CheckPlan(plan, last_pass, setup(), membership.memory));
    RETURN_IF_ERROR(runner.Launch(plan));
    // Waiting is how a rank notices its own failures, so it waits whenever the leader may.
    const Ticket before = std::exchange(last_ticket, runner.Mark());
    RETURN_IF_ERROR(runner.Collect(plan.overlapped != 0 ? before : last_ticket));
    if (plan.HasExports()) RETURN_IF_ERROR(leader.Send(runner.exported()));
    if (!plan.segments.empty()) last_pass = std::move(plan);
    return absl::OkStatus();
  };
  absl::Status status;
  while (status.ok()) status = step();
  return status;
}

void Rank::Abort(const absl::Status& reason) {
  const absl::MutexLock lock(&mutex_);
  if (group_ != nullptr) group_->Abort(reason);
}

void Rank::SetGroup(Collective* group) {
  const absl::MutexLock lock(&mutex_);
  group_ = group;
}

uint64_t Rank::layers_launched() const {
  return target_.model->layers_launched() + (draft_.model ? draft_.model->layers_launched() : 0);
}

Settings Rank::model_settings() const {
  Settings settings = setup().Describe();
  settings["weights"] = options_.random_weights ? "random" : Cat(absl::Hex(target_.fingerprint));
  return settings;
}

Settings Rank::group_settings() const {
  Settings settings = model_settings();
  settings["tp"] = Cat(options_.ranks);
  settings["kernels"] = kernel_path();
  settings["exact"] = exact() ? "on" : "off";
  settings["graphs"] = options_.graphs ? "on" : "off";
  settings["block"] = Cat(setup().rules[0].block);
  settings["max-context"] = Cat(setup().max_context);
  settings["step-tokens"] = Cat(setup().step_tokens);
  settings["max-running"] = Cat(options_.max_running);
  return settings;
}

std::string Rank::kv_signature() const {
  // Saved pages have no tail, and a context's file says in which mode they were read.
  Settings settings = model_settings();
  settings.erase("skim-tail");
  settings.erase("attention-modes");
  return Cat("revision=", kKvRevision, "; kernels=", kernel_path(), exact() ? "" : " (not exact)",
             "; page=", setup().rules[0].block, "; ",
             absl::StrJoin(settings, "; ", absl::PairFormatter("=")));
}

}  // namespace longleaf
