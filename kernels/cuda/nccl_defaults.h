// What NCCL is told through the environment, where the user has said nothing.
#pragma once

#include <string>

namespace longleaf {

// Comes before the process's first call to NCCL. `address` is this host's, as other ranks reach it.
void SetNcclDefaults(const std::string& address);

// The network interface that has this address or host name, or empty if none has.
std::string InterfaceOf(const std::string& address);

}  // namespace longleaf
