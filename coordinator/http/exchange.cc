#include "coordinator/http/exchange.h"

#include "base/json.h"

namespace longleaf {
namespace {

Json OpenAiError(const HttpError& error) {
  const char* type = error.status < 500 ? "invalid_request_error" : "server_error";
  if (error.status == 401) type = "authentication_error";
  if (error.status == 404) type = "not_found_error";
  if (error.status == 429) type = "rate_limit_error";
  return {{"error",
           {{"message", error.message},
            {"type", type},
            {"param", error.param.empty() ? Json() : Json(error.param)},
            {"code", error.status}}}};
}

Json AnthropicError(const HttpError& error) {
  Json type = OpenAiError(error)["error"]["type"];
  if (error.status == 413) type = "request_too_large";
  if (error.status == 500) type = "api_error";
  if (error.status == 503) type = "overloaded_error";
  if (error.status == 504) type = "timeout_error";
  return {{"type", "error"}, {"error", {{"type", std::move(type)}, {"message", error.message}}}};
}

}  // namespace

std::string_view HttpRequest::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

HttpResponse ErrorResponse(const HttpError& error, ErrorShape shape) {
  const Json body = shape == ErrorShape::kAnthropic ? AnthropicError(error) : OpenAiError(error);
  HttpResponse response{.status = error.status,
                        .headers = error.headers,
                        .body = body.dump(-1, ' ', false, Json::error_handler_t::replace)};
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 429 || error.status == 503) {
    response.headers.emplace_back("Retry-After", std::to_string(error.retry_seconds));
  }
  return response;
}

}  // namespace longleaf
