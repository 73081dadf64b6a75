#include "coordinator/http/routing.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace longleaf {
namespace {

std::string PercentDecode(absl::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '%' && i + 2 < text.size() && absl::ascii_isxdigit(text[i + 1]) &&
        absl::ascii_isxdigit(text[i + 2])) {
      decoded += absl::HexStringToBytes(text.substr(i + 1, 2));
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

using Halves = std::pair<absl::string_view, absl::string_view>;

Halves SplitAt(char separator, absl::string_view text) {
  return absl::StrSplit(text, absl::MaxSplits(separator, 1));
}

}  // namespace

HttpRequest ReadTarget(std::string_view target) {
  const auto [path, query] = SplitAt('?', AbslView(target));
  HttpRequest request{.path = PercentDecode(path)};
  for (const absl::string_view parameter : absl::StrSplit(query, '&', absl::SkipEmpty())) {
    const auto [name, value] = SplitAt('=', parameter);
    request.query[PercentDecode(name)] = PercentDecode(value);
  }
  return request;
}

std::variant<const Route*, HttpError> FindRoute(std::span<const Route> routes,
                                                const HttpRequest& request) {
  std::vector<std::string> methods;
  for (const Route& route : routes) {
    const bool matches = route.path.ends_with('/') ? request.path.starts_with(route.path)
                                                   : request.path == route.path;
    if (!matches) continue;
    if (route.method == (request.method == "HEAD" ? "GET" : request.method)) return &route;
    methods.push_back(route.method);
  }
  if (!methods.empty()) {
    const std::string allowed = absl::StrJoin(methods, ", ");
    return HttpError{.status = 405,
                     .message = Cat("this path takes ", allowed),
                     .headers = {{"Allow", allowed}}};
  }
  std::set<std::string> paths;
  for (const Route& route : routes) paths.insert(route.path);
  return HttpError{404, Cat("no such path; this server has ", absl::StrJoin(paths, " "))};
}

ErrorShape ErrorShapeAt(std::span<const Route> routes, std::string_view target) {
  const auto route = std::ranges::find_if(
      routes, [target](const Route& candidate) { return target.starts_with(candidate.path); });
  return route == routes.end() ? ErrorShape::kOpenAi : route->error_shape;
}

}  // namespace longleaf
