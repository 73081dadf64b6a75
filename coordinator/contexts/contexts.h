// The context calls of proto/longleaf.proto.
#pragma once

#include <memory>

#include "coordinator/call.h"

namespace longleaf {

struct Job;
struct Services;

// Any thread may call, and nothing blocks. Errors are the coordinator's, and ALREADY_EXISTS and
// FAILED_PRECONDITION. A change that is cancelled may have been stored all the same.
class Contexts {
 public:
  using CallPtr = std::shared_ptr<Call>;

  // The services outlive it.
  static absl::StatusOr<std::unique_ptr<Contexts>> Open(Services& services);
  // Admission must be idle.
  ~Contexts();

  CallPtr Create(Caller caller, v1::CreateContextRequest request, Done<v1::Context> done);
  CallPtr Append(Caller caller, v1::AppendContextRequest request, Done<v1::Context> done);
  CallPtr Fork(Caller caller, v1::ForkContextRequest request, Done<v1::Context> done);
  CallPtr Truncate(Caller caller, v1::TruncateContextRequest request, Done<v1::Context> done);
  CallPtr Erase(Caller caller, v1::EraseContextRequest request, Done<v1::Context> done);
  CallPtr Get(Caller caller, v1::GetContextRequest request, Done<v1::Context> done);
  CallPtr List(Caller caller, v1::ListContextsRequest request, Done<v1::ListContextsResponse> done);
  CallPtr Delete(Caller caller, v1::DeleteContextRequest request,
                 Done<v1::DeleteContextResponse> done);
  CallPtr Save(Caller caller, v1::SaveContextRequest request, Done<v1::Context> done);
  std::shared_ptr<Stream<v1::ContextBytes>> Export(Caller caller, v1::ExportContextRequest request);
  std::shared_ptr<Upload<v1::ImportContextRequest, v1::Context>> Import(Caller caller);

  // For a checked request that names a context: loads that, and restores its KV.
  void Prepare(Caller caller, v1::GenerateRequest request, Done<Job> done);

  // Saves again the contexts that have grown past their saved KV, as far as groups hold them.
  // Blocks until that is done or `deadline` has come. Admission must be idle.
  void SaveGrown(absl::Time deadline);

 private:
  struct Parts;
  explicit Contexts(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace longleaf
