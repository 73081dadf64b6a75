// Accepts TCP connections for a gRPC server. gRPC's own listener has no cap, and never accepts
// again once the process has run out of descriptors.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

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
  // The kernel drops those whose peer takes none of their data for `patience`.
  void Start(size_t max_connections, absl::Duration patience, Serve serve);
  // What the kernel has received on the open connections from `peer`, which is as gRPC writes it:
  // "ipv4:127.0.0.1:5000". Any thread may call.
  uint64_t BytesFrom(std::string_view peer) const;

 private:
  struct Connection {
    int descriptor;
    ino_t inode;

    bool IsOpen() const;
  };

  TcpListener() = default;
  void Accept(size_t max_connections, absl::Duration patience, const Serve& serve);
  bool Admit(int connection, std::string peer, size_t max_connections);

  std::vector<int> sockets_;
  int port_ = 0;
  mutable absl::Mutex mutex_;
  std::multimap<std::string, Connection> connections_;  // By peer. Some may have been closed since.
  std::thread thread_;
};

}  // namespace longleaf
