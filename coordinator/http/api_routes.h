#pragma once

#include <vector>

#include "coordinator/http/server.h"

namespace longleaf {

class Coordinator;

// The APIs of docs/http.md, behind the coordinator's keys. The coordinator outlives the server.
std::vector<Route> ApiRoutes(Coordinator& coordinator);

}  // namespace longleaf
