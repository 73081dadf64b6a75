// Accepts TCP connections for a gRPC server. gRPC's own listener has no cap, and never accepts
// again once the process has run out of descriptors.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"

namespace longleaf {

class TcpListener {
 public:
  // Takes over a connection, on the listener's thread.
  using Serve = std::function<void(int listening_socket, int connection)>;

  // On every address of host:port. 0.0.0.0 and [::] each mean both.
  static absl::StatusOr<std::unique_ptr<TcpListener>> Bind(const std::string& address);
  // Stops listening. The connections stay open.
  ~TcpListener();

  int port() const { return port_; }
  // Connections past the limit, or past half of the process's descriptors, are closed at once.
  void Start(size_t max_connections, Serve serve);

 private:
  TcpListener() = default;
  void Accept(size_t max_connections, const Serve& serve);
  bool HasRoom(size_t max_connections);

  std::vector<int> sockets_;
  int port_ = 0;
  std::map<int, ino_t> connections_;  // By descriptor. Some may have been closed since.
  std::thread thread_;
};

}  // namespace longleaf
