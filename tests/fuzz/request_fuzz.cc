// Any body must become requests that protobuf can carry, or a 4xx error in valid JSON.
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/check.h"
#include "coordinator/http/anthropic.h"
#include "coordinator/http/context_json.h"
#include "coordinator/http/openai_request.h"
#include "coordinator/http/responses.h"

namespace longleaf {
namespace {

void CheckAccepted(const google::protobuf::Message& request) {
  const std::unique_ptr<google::protobuf::Message> copy(request.New());
  LONGLEAF_CHECK(copy->ParseFromString(request.SerializeAsString()));
}

void CheckAccepted(const Completion& completion) {
  LONGLEAF_CHECK(!completion.requests.empty() && completion.requests.size() <= kMaxPrompts);
  for (const v1::GenerateRequest& request : completion.requests) {
    CheckAccepted(request);
    LONGLEAF_CHECK(!request.has_n() || request.n() > 0);
    for (const std::string& tool : request.chat().tools_json()) LONGLEAF_CHECK(Json::accept(tool));
  }
  const std::vector<v1::GenerateResponse> answers(completion.requests.size());
  LONGLEAF_CHECK(Json::accept(completion.writer->Whole(answers)));
}

void CheckAccepted(const ContextCall& call) {
  std::visit([](const auto& request) { CheckAccepted(request); }, call.request);
}

template <class Result>
void Check(const absl::StatusOr<Result>& result) {
  if (result.ok()) return CheckAccepted(*result);
  const HttpResponse response = ErrorResponse(ToHttpError(result.status(), "id"));
  LONGLEAF_CHECK(response.status == 400 || response.status == 404);
  LONGLEAF_CHECK(response.body.size() < 2048 && ParseJson(response.body).ok());
}

}  // namespace
}  // namespace longleaf

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view body(reinterpret_cast<const char*>(data), size);
  longleaf::Check(longleaf::ParseCompletion(body, "id"));
  longleaf::Check(longleaf::ParseChatCompletion(body, "id"));
  longleaf::Check(longleaf::ParseMessages(body, "id"));
  longleaf::Check(longleaf::ParseTokenCount(body, "m"));
  const auto store = std::make_shared<longleaf::ResponseStore>();
  store->Put("key", "resp_0", {});
  longleaf::Check(longleaf::ParseResponse(body, {store, "key", "1"}));
  for (const char* path : {"", "/c/append", "/c/fork", "/c/truncate", "/c/erase", "/c/save"}) {
    const longleaf::HttpRequest request{.method = "POST",
                                        .path = longleaf::Cat(longleaf::kContextsPath, path),
                                        .body = std::string(body)};
    longleaf::Check(longleaf::ParseContextCall(request, "m"));
  }
  longleaf::Check(longleaf::ParseTokenize(body, "m"));
  longleaf::Check(longleaf::ParseDetokenize(body, "m"));
  return 0;
}
