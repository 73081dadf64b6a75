#include "proto/listener.h"

#include <arpa/inet.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <system_error>

#include "absl/time/clock.h"
#include "base/status.h"

namespace longleaf {
namespace {

constexpr absl::Duration kPauseWithoutDescriptors = absl::Milliseconds(20);

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

// It lies at the same offset in both families.
in_port_t& PortOf(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

// 0 if the descriptor is closed.
ino_t InodeOf(int descriptor) {
  struct stat facts{};
  return fstat(descriptor, &facts) == 0 ? facts.st_ino : 0;
}

// The address and the port, with no brackets and no zone.
std::string PeerName(const sockaddr_in6& address) {
  const void* host = &address.sin6_addr;
  if (address.sin6_family == AF_INET)
    host = &reinterpret_cast<const sockaddr_in*>(&address)->sin_addr;
  char text[INET6_ADDRSTRLEN] = {};
  inet_ntop(address.sin6_family, host, text, sizeof text);
  return Cat(text, ":", ntohs(address.sin6_port));
}

// The same, from a URI such as "ipv6:%5Bfe80::1%252%5D:5000".
std::string PeerName(std::string_view uri) {
  const size_t port = uri.rfind(':');
  if (port == uri.npos) return "";
  std::string_view host = uri.substr(0, port).substr(std::min(uri.find(':') + 1, port));
  if (host.starts_with("%5B")) host.remove_prefix(3);
  return Cat(host.substr(0, host.find('%')), uri.substr(port));
}

// The socket, or -1 with errno set. Fills in a port of 0.
int Listen(addrinfo& address) {
  const int socket = ::socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (socket < 0) return -1;
  SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.ai_family == AF_INET6) SetOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 1);
  if (bind(socket, address.ai_addr, address.ai_addrlen) == 0 && listen(socket, SOMAXCONN) == 0 &&
      getsockname(socket, address.ai_addr, &address.ai_addrlen) == 0) {
    return socket;
  }
  const int error = errno;
  close(socket);
  errno = error;
  return -1;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TcpListener>> TcpListener::Bind(const std::string& address) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host == "0.0.0.0" || host == "::" ? nullptr : host.c_str(),
                                    address.substr(colon + 1).c_str(), &hints, &found)) {
    return absl::UnavailableError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);

  std::unique_ptr<TcpListener> self(new TcpListener);
  absl::Status failure;
  std::set<std::string> seen;  // A hosts file may list an address twice.
  for (; found != nullptr; found = found->ai_next) {
    if (!seen.emplace(reinterpret_cast<char*>(found->ai_addr), found->ai_addrlen).second) continue;
    if (self->port_ != 0) PortOf(found->ai_addr) = htons(self->port_);
    if (const int socket = Listen(*found); socket >= 0) {
      self->sockets_.push_back(socket);
      self->port_ = ntohs(PortOf(found->ai_addr));
      continue;
    }
    const int error = errno;
    failure = absl::UnavailableError(std::generic_category().message(error));
    // A host may well lack one of the two families, but another server must not have one.
    if (error == EADDRINUSE && !address.ends_with(":0")) return failure;
  }
  if (self->sockets_.empty()) return failure;
  return self;
}

TcpListener::~TcpListener() {
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
  for (const int socket : sockets_) close(socket);
}

void TcpListener::Start(size_t max_connections, absl::Duration patience, Serve serve) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  const size_t limit = std::min<size_t>(max_connections, descriptors.rlim_cur / 2);
  thread_ = std::thread(&TcpListener::Accept, this, limit, patience, std::move(serve));
}

void TcpListener::Accept(size_t max_connections, absl::Duration patience, const Serve& serve) {
  std::vector<pollfd> watched;
  for (const int socket : sockets_) watched.push_back({.fd = socket, .events = POLLIN});
  while (true) {
    poll(watched.data(), watched.size(), -1);
    for (const pollfd& socket : watched) {
      if ((socket.revents & POLLHUP) != 0) return;
      if (socket.revents == 0) continue;
      sockaddr_in6 peer{};
      socklen_t size = sizeof peer;
      const int connection = accept4(socket.fd, reinterpret_cast<sockaddr*>(&peer), &size,
                                     SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (connection < 0) {
        if (errno != EAGAIN && errno != ECONNABORTED) absl::SleepFor(kPauseWithoutDescriptors);
      } else if (Admit(connection, PeerName(peer), max_connections)) {
        SetOption(connection, IPPROTO_TCP, TCP_NODELAY, 1);
        SetOption(connection, IPPROTO_TCP, TCP_USER_TIMEOUT,
                  static_cast<int>(absl::ToInt64Milliseconds(patience)));
        serve(socket.fd, connection);
      } else {
        close(connection);
      }
    }
  }
}

// gRPC does not say when it closes a connection, but the descriptor then names another file.
bool TcpListener::Connection::IsOpen() const { return InodeOf(descriptor) == inode; }

bool TcpListener::Admit(int connection, std::string peer, size_t max_connections) {
  const absl::MutexLock lock(&mutex_);
  if (connections_.size() >= max_connections) {
    std::erase_if(connections_, [](const auto& each) { return !each.second.IsOpen(); });
  }
  if (connections_.size() >= max_connections) return false;
  connections_.emplace(std::move(peer), Connection{connection, InodeOf(connection)});
  return true;
}

uint64_t TcpListener::BytesFrom(std::string_view peer) const {
  const absl::MutexLock lock(&mutex_);
  uint64_t bytes = 0;
  for (auto [each, end] = connections_.equal_range(PeerName(peer)); each != end; ++each) {
    tcp_info info{};
    socklen_t size = sizeof info;
    getsockopt(each->second.descriptor, IPPROTO_TCP, TCP_INFO, &info, &size);
    if (each->second.IsOpen()) bytes += info.tcpi_bytes_received;
  }
  return bytes;
}

}  // namespace longleaf
