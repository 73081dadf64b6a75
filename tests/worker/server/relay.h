#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "base/check.h"

namespace longleaf {

// Forwards loopback connections to a port, and can fall silent with the connections still open, as
// a frozen process or a cut cable does.
class Relay {
 public:
  Relay() {
    sockaddr_in address = Loopback(0);
    socklen_t size = sizeof address;
    LONGLEAF_CHECK(bind(listener_, reinterpret_cast<sockaddr*>(&address), size) == 0);
    LONGLEAF_CHECK(listen(listener_, 8) == 0);
    getsockname(listener_, reinterpret_cast<sockaddr*>(&address), &size);
    port_ = ntohs(address.sin_port);
    thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  }

  int port() const { return port_; }
  // Until there is a target, connections are closed at once.
  void SetTarget(int port) { target_ = port; }
  void SetFrozen(bool frozen) { frozen_ = frozen; }

 private:
  static sockaddr_in Loopback(int port) {
    return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  }

  // The listener is first; after it, neighbours are the two halves of a connection.
  void Run(const std::stop_token& stop) {
    std::vector<pollfd> sockets = {{listener_, POLLIN}};
    while (!stop.stop_requested()) {
      const size_t count = frozen_ ? 0 : sockets.size();
      if (poll(sockets.data(), count, 10) <= 0) continue;
      for (size_t i = 1; i < count; i += 2) {
        pollfd& near = sockets[i];
        pollfd& far = sockets[i + 1];
        if (Forward(near, far) && Forward(far, near)) continue;
        close(std::exchange(near.fd, -1));
        close(std::exchange(far.fd, -1));
      }
      if (sockets[0].revents != 0) Accept(sockets);
    }
    for (const pollfd& socket : sockets) close(socket.fd);
  }

  void Accept(std::vector<pollfd>& sockets) {
    const int near = accept(listener_, nullptr, nullptr);
    const int far = socket(AF_INET, SOCK_STREAM, 0);
    const sockaddr_in address = Loopback(target_);
    if (target_ != 0 &&
        connect(far, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
      sockets.insert(sockets.end(), {{near, POLLIN}, {far, POLLIN}});
    } else {
      close(near);
      close(far);
    }
  }

  static bool Forward(const pollfd& from, const pollfd& to) {
    if (from.revents == 0) return true;
    std::array<char, 65536> bytes;
    const ssize_t count = read(from.fd, bytes.data(), bytes.size());
    return count > 0 && send(to.fd, bytes.data(), count, MSG_NOSIGNAL) == count;
  }

  const int listener_ = socket(AF_INET, SOCK_STREAM, 0);
  int port_ = 0;
  std::atomic<int> target_ = 0;
  std::atomic<bool> frozen_ = false;
  std::jthread thread_;
};

}  // namespace longleaf
