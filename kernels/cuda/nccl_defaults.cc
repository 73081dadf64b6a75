#include "kernels/cuda/nccl_defaults.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <cstdlib>

#include "absl/cleanup/cleanup.h"

namespace longleaf {
namespace {

bool SameHost(const sockaddr* a, const sockaddr* b) {
  if (a == nullptr || a->sa_family != b->sa_family) return false;
  if (a->sa_family == AF_INET) {
    return reinterpret_cast<const sockaddr_in*>(a)->sin_addr.s_addr ==
           reinterpret_cast<const sockaddr_in*>(b)->sin_addr.s_addr;
  }
  return IN6_ARE_ADDR_EQUAL(&reinterpret_cast<const sockaddr_in6*>(a)->sin6_addr,
                            &reinterpret_cast<const sockaddr_in6*>(b)->sin6_addr);
}

void SetDefault(const char* name, const std::string& value) {
  setenv(name, value.c_str(), /*replace=*/0);
}

}  // namespace

void SetNcclDefaults(const std::string& address) {
  // Otherwise the first large collective allocates its buffers after the KV pool has been sized.
  SetDefault("NCCL_RUNTIME_CONNECT", "0");
  // Ops on buffers that a graph has registered can hang between hosts, with no error.
  SetDefault("NCCL_GRAPH_REGISTER", "0");
  // Loopback is also what a rank says when it has not been told its address. NCCL then chooses.
  const std::string interface = InterfaceOf(address);
  // Without the equals sign, eth1 would also match eth10.
  if (!interface.empty() && interface != "lo") SetDefault("NCCL_SOCKET_IFNAME", "=" + interface);
}

std::string InterfaceOf(const std::string& address) {
  addrinfo* resolved = nullptr;
  if (getaddrinfo(address.c_str(), nullptr, nullptr, &resolved) != 0) return "";
  const absl::Cleanup free_resolved = [&] { freeaddrinfo(resolved); };
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return "";
  const absl::Cleanup free_interfaces = [&] { freeifaddrs(interfaces); };
  for (const addrinfo* host = resolved; host != nullptr; host = host->ai_next) {
    for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
      if (SameHost(each->ifa_addr, host->ai_addr)) return each->ifa_name;
    }
  }
  return "";
}

}  // namespace longleaf
