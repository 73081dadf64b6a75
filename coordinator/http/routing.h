// From a request's target to the route that serves it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "coordinator/http/server.h"

namespace longleaf {

// A request with only its path and its query.
HttpRequest ReadTarget(std::string_view target);

// The first route with the request's path and method, or else the 404 or 405 to answer with.
std::variant<const Route*, HttpError> FindRoute(std::span<const Route> routes,
                                                const HttpRequest& request);

// Needs only the target, since a body may be refused for its size before the route is sought.
ErrorShape ErrorShapeAt(std::span<const Route> routes, std::string_view target);

}  // namespace longleaf
