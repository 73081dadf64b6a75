// From a request's target to the route that serves it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "coordinator/http/server.h"

namespace longleaf {

// Drops the query and undoes percent-encoding.
std::string DecodePath(std::string_view target);

// The first route with the request's path, or else the 404 or 405 to answer with.
std::variant<const Route*, HttpResponse> FindRoute(std::span<const Route> routes,
                                                   const HttpRequest& request);

}  // namespace longleaf
