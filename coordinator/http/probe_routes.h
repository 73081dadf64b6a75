#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/http/server.h"

namespace prometheus {
class Collectable;
}

namespace longleaf {

// /health, /live and /metrics, which every process serves without a key. `readiness` must not
// block. The metrics outlive the server.
std::vector<Route> ProbeRoutes(std::function<absl::Status()> readiness,
                               std::vector<const prometheus::Collectable*> metrics,
                               const std::map<std::string, std::string>& labels = {});

}  // namespace longleaf
