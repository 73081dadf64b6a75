// The JSON of the context routes; see docs/contexts.md.
#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "coordinator/http/dialect.h"

namespace longleaf {

inline constexpr std::string_view kContextsPath = "/v1/contexts";

using ContextRequest =
    std::variant<v1::CreateContextRequest, v1::AppendContextRequest, v1::ForkContextRequest,
                 v1::TruncateContextRequest, v1::EraseContextRequest, v1::SaveContextRequest,
                 v1::GetContextRequest, v1::ListContextsRequest, v1::DeleteContextRequest>;

struct ContextCall {
  ContextRequest request;
  FieldNames names;
};

// For a request that was routed to kContextsPath or below it. A POST has its fields in the body,
// and any other in the query. A `model` other than `served` is NOT_FOUND.
absl::StatusOr<ContextCall> ParseContextCall(const HttpRequest& request, std::string_view served);

std::string ContextText(const v1::Context& context);

}  // namespace longleaf
