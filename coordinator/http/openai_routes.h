#pragma once

#include <vector>

#include "coordinator/http/server.h"

namespace longleaf {

class Coordinator;

// The API of docs/http.md, behind the coordinator's keys. The coordinator outlives the server.
std::vector<Route> OpenAiRoutes(Coordinator& coordinator);

}  // namespace longleaf
