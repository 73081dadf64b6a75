// The service of proto/longleaf.proto, apart from any transport.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/call.h"
#include "coordinator/options.h"
#include "proto/longleaf.pb.h"

namespace prometheus {
class Registry;
}

namespace longleaf {

class Contexts;

// Any thread may call, and nothing blocks except where noted. Errors are:
//   INVALID_ARGUMENT     a bad request; see FieldOf
//   NOT_FOUND            another model, or no such context; see FieldOf
//   ABORTED              a context changed, or has another length than expected
//   RESOURCE_EXHAUSTED   overload (see RetryHintOf), a quota or a full disk
//   UNAVAILABLE          no group is ready, or the coordinator is draining; see RetryHintOf
//   INTERNAL             the request kept bringing groups down
//   DEADLINE_EXCEEDED, CANCELLED, DATA_LOSS
class Coordinator {
 public:
  // Returns without waiting for any group. The registry outlives the coordinator.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(CoordinatorOptions options,
                                                             prometheus::Registry& registry);
  // Ends the calls that remain. Stop the transports first.
  ~Coordinator();

  // The tenant for the value of an Authorization header, or UNAUTHENTICATED.
  absl::StatusOr<std::string> Authenticate(std::string_view authorization) const;

  // The first piece comes only once a group has taken the request, so a refusal is always the
  // first thing read. A slow reader gets larger pieces.
  std::shared_ptr<Stream<v1::GenerateResponse>> GenerateStream(Caller caller,
                                                               v1::GenerateRequest request);
  // GenerateStream, folded.
  std::shared_ptr<Call> Generate(Caller caller, v1::GenerateRequest request,
                                 Done<v1::GenerateResponse> done);

  void Tokenize(const Caller& caller, v1::TokenizeRequest request, Done<v1::TokenizeResponse> done);
  void Detokenize(const Caller& caller, v1::DetokenizeRequest request,
                  Done<v1::DetokenizeResponse> done);

  v1::Model model() const;
  v1::Cluster cluster() const;
  Contexts& contexts();

  // OK if a request could be served, or else why not.
  absl::Status Ready() const;
  // Blocks until Ready, and returns the reason if `timeout` passes first.
  absl::Status AwaitReady(absl::Duration timeout) const;
  // Calls `listener` with whether it is Ready, now and after each change. Replaces the last one.
  void OnReadiness(std::function<void(bool)> listener);

  // Turns unready and refuses new calls. Blocks until those in progress have ended, and ends any
  // that outlast `grace` with UNAVAILABLE. What is left of it goes to saving contexts that have
  // grown.
  void Drain(absl::Duration grace);

 private:
  struct Parts;
  explicit Coordinator(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace longleaf
