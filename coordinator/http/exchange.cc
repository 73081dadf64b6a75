#include "coordinator/http/exchange.h"

#include "base/json.h"

namespace longleaf {
namespace {

const char* ErrorType(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 404:
      return "not_found_error";
    case 429:
      return "rate_limit_error";
    default:
      return status < 500 ? "invalid_request_error" : "server_error";
  }
}

}  // namespace

std::string_view HttpRequest::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

HttpResponse ErrorResponse(int status, std::string_view message, std::string_view param,
                           int retry_seconds) {
  const Json error = {{"message", message},
                      {"type", ErrorType(status)},
                      {"param", param.empty() ? Json() : Json(param)},
                      {"code", status}};
  HttpResponse response{.status = status};
  response.body = Json{{"error", error}}.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (status == 429 || status == 503) {
    response.headers.emplace_back("Retry-After", std::to_string(retry_seconds));
  }
  return response;
}

}  // namespace longleaf
