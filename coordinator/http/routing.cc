#include "coordinator/http/routing.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/status.h"

namespace longleaf {

std::string DecodePath(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (size_t i = 0; i < target.size(); ++i) {
    if (target[i] == '%' && i + 2 < target.size() && absl::ascii_isxdigit(target[i + 1]) &&
        absl::ascii_isxdigit(target[i + 2])) {
      path += absl::HexStringToBytes(AbslView(target.substr(i + 1, 2)));
      i += 2;
    } else {
      path += target[i];
    }
  }
  return path;
}

std::variant<const Route*, HttpResponse> FindRoute(std::span<const Route> routes,
                                                   const HttpRequest& request) {
  const auto route = std::ranges::find_if(routes, [&](const Route& candidate) {
    return candidate.path.ends_with('/') ? request.path.starts_with(candidate.path)
                                         : request.path == candidate.path;
  });
  if (route == routes.end()) {
    std::string known;
    for (const Route& other : routes) known += Cat(" ", other.path);
    return ErrorResponse(404, Cat("no such path; this server has", known));
  }
  if (route->method != (request.method == "HEAD" ? "GET" : request.method)) {
    HttpResponse refusal = ErrorResponse(405, Cat(route->path, " takes ", route->method));
    refusal.headers.emplace_back("Allow", route->method);
    return refusal;
  }
  return &*route;
}

}  // namespace longleaf
