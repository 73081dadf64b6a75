#pragma once

#include <string_view>

namespace longleaf {

// Whether a host:port spells out this machine, which a proxy would take to mean itself.
inline bool NamesLoopback(std::string_view target) {
  for (const std::string_view scheme : {"dns:///", "ipv4:", "ipv6:"}) {
    if (target.starts_with(scheme)) target.remove_prefix(scheme.size());
  }
  if (target.starts_with("[::1]") || target.starts_with("[::]")) return true;
  const std::string_view host = target.substr(0, target.find(':'));
  return host == "localhost" || host == "0.0.0.0" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == host.npos);
}

}  // namespace longleaf
