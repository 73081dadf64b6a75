#pragma once

#include <functional>
#include <optional>
#include <string>

#include "coordinator/contexts/operation.h"
#include "coordinator/contexts/splice.h"
#include "coordinator/contexts/store.h"
#include "coordinator/services.h"

namespace longleaf {

// Checks requests about contexts and applies them to the store; KV is not its business. Any thread
// may call, and calls block.
class ContextEditor {
 public:
  struct Edit {
    StoredContext after;
    std::optional<StoredContext> replaced;  // If it is no longer a prefix of that.
  };

  // Both outlive it.
  ContextEditor(const Services& services, ContextStore& store)
      : services_(services), store_(store) {}

  // Errors name `field`.
  absl::StatusOr<StoredContext> Read(const Operation& operation, const std::string& name,
                                     std::string_view field = "name") const;
  // Read that counts as a use.
  absl::StatusOr<StoredContext> Use(const Operation& operation, const std::string& name,
                                    std::string_view field = "name");

  absl::StatusOr<Edit> Apply(const Operation& operation, const v1::CreateContextRequest& request);
  absl::StatusOr<Edit> Apply(const Operation& operation, const v1::AppendContextRequest& request);
  absl::StatusOr<Edit> Apply(const Operation& operation, const v1::TruncateContextRequest& request);
  absl::StatusOr<Edit> Apply(const Operation& operation, const v1::EraseContextRequest& request);
  absl::StatusOr<StoredContext> Fork(const Operation& operation,
                                     const v1::ForkContextRequest& request);
  absl::StatusOr<StoredContext> Delete(const Operation& operation,
                                       const v1::DeleteContextRequest& request);
  // Stores the tokens of `grown`, unless the context has changed since its head was read.
  absl::StatusOr<StoredContext> Replace(const StoredContext& grown);

  // A context for a client's file, not yet stored. Since the file's KV may be anything, it gets a
  // salt that only it and its forks have.
  absl::StatusOr<StoredContext> Draft(const Operation& operation,
                                      const v1::ImportContextRequest& request,
                                      const internal::ContextHead& head, Tokens tokens) const;

 private:
  absl::StatusOr<StoredContext> Blank(const Operation& operation, const std::string& name,
                                      std::optional<int64_t> ttl_seconds,
                                      std::string_view field = "name") const;
  absl::StatusOr<Prompt> Encode(Content content, const StoredContext& before) const;
  absl::StatusOr<Splice> PlanErase(const v1::EraseContextRequest& request,
                                   const StoredContext& context) const;
  // Makes the splice that `plan` gives for the context's tokens.
  absl::StatusOr<Edit> Change(
      const Operation& operation, const std::string& name, std::optional<int> expected_length,
      const std::function<absl::StatusOr<Splice>(const StoredContext&)>& plan);

  const Services& services_;
  ContextStore& store_;
};

template <class Request>
std::optional<int> ExpectedLength(const Request& request) {
  return request.has_expected_length() ? std::optional(request.expected_length()) : std::nullopt;
}

}  // namespace longleaf
