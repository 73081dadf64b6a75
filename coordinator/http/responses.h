// OpenAI's Responses API; see docs/responses.md.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/http/dialect.h"
#include "coordinator/http/response_store.h"

namespace longleaf {

// Where a response is kept, and where the one that it follows is sought.
struct ResponsePlace {
  std::shared_ptr<ResponseStore> store;
  std::string tenant;
  std::string id;  // Without a prefix, and never used before.
};

absl::StatusOr<Completion> ParseResponse(std::string_view body, ResponsePlace place);

// A model knows only functions with one name each. This is what the client calls one of them.
struct OfferedTool {
  std::string name;
  std::string space;    // Its namespace, if it has one.
  bool custom = false;  // Takes free text, which the model gives as the argument `input`.
};

// What a response needs of its request.
struct ResponsePlan {
  ResponsePlace place;
  bool stores = false;
  // The conversation as StoredResponse has it, without the answer, is `earlier` and then `added`.
  std::shared_ptr<const StoredResponse> previous;
  std::string_view earlier;  // In `previous`.
  std::string added;
  std::map<std::string, OfferedTool> tools;  // By the name that the model sees.
  // Members that repeat the request's, as JSON text.
  std::vector<std::pair<std::string, std::string>> echoed;
};

std::unique_ptr<AnswerWriter> MakeResponseWriter(ResponsePlan plan);

}  // namespace longleaf
