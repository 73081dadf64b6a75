#include "proto/listener.h"

#include <gtest/gtest.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>

#include "base/status.h"

namespace longleaf {
namespace {

// One connection to a listener of our own, with both of its ends.
class ListenerTest : public testing::Test {
 protected:
  ~ListenerTest() override {
    close(client);
    close(server);
  }

  void Connect(const std::string& host, absl::Duration patience = absl::Minutes(1)) {
    listener->Start(1, patience, [this](int, int connection) { accepted.set_value(connection); });
    addrinfo* address = nullptr;
    ASSERT_EQ(getaddrinfo(host.c_str(), Cat(listener->port()).c_str(), nullptr, &address), 0);
    client = socket(address->ai_family, SOCK_STREAM, 0);
    ASSERT_EQ(connect(client, address->ai_addr, address->ai_addrlen), 0);
    getsockname(client, address->ai_addr, &address->ai_addrlen);
    client_port = ntohs(reinterpret_cast<sockaddr_in*>(address->ai_addr)->sin_port);
    freeaddrinfo(address);
    server = accepted.get_future().get();
  }

  void Send(size_t bytes) {
    ASSERT_EQ(write(client, std::string(bytes, 'x').data(), bytes), bytes);
    pollfd readable{.fd = server, .events = POLLIN};
    ASSERT_EQ(poll(&readable, 1, 30'000), 1);
  }

  std::promise<int> accepted;
  std::unique_ptr<TcpListener> listener = TcpListener::Bind("127.0.0.1:0").value();
  int client = -1;
  int client_port = 0;
  int server = -1;
};

TEST_F(ListenerTest, DropsAPeerThatTakesNoData) {
  Connect("127.0.0.1", absl::Milliseconds(300));
  const std::string bytes(1 << 20, 'x');
  while (write(server, bytes.data(), bytes.size()) > 0) continue;
  pollfd broken{.fd = server};
  ASSERT_EQ(poll(&broken, 1, 30'000), 1);
  EXPECT_EQ(send(server, "x", 1, MSG_NOSIGNAL), -1);
  EXPECT_EQ(errno, ETIMEDOUT);
}

TEST_F(ListenerTest, CountsAPeersBytesWhileItsConnectionIsOpen) {
  Connect("127.0.0.1");
  Send(1000);
  EXPECT_EQ(listener->BytesFrom(Cat("ipv4:127.0.0.1:", client_port)), 1000);
  EXPECT_EQ(listener->BytesFrom(Cat("ipv4:127.0.0.2:", client_port)), 0);
  EXPECT_EQ(listener->BytesFrom("unknown"), 0);
  dup2(client, server);
  EXPECT_EQ(listener->BytesFrom(Cat("ipv4:127.0.0.1:", client_port)), 0);
}

TEST_F(ListenerTest, KnowsAnIpv6PeerByGrpcsName) {
  auto bound = TcpListener::Bind("[::1]:0");
  if (!bound.ok()) GTEST_SKIP() << "DID NOT RUN: no IPv6 loopback: " << bound.status();
  listener = *std::move(bound);
  Connect("::1");
  Send(1000);
  EXPECT_EQ(listener->BytesFrom(Cat("ipv6:%5B::1%5D:", client_port)), 1000);
  EXPECT_EQ(listener->BytesFrom(Cat("ipv6:%5B::1%252%5D:", client_port)), 1000);
}

}  // namespace
}  // namespace longleaf
