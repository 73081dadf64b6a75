#include "coordinator/http/server.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <list>
#include <random>
#include <thread>

#include "base/status.h"

namespace longleaf {
namespace {

using std::chrono::milliseconds;
using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ExchangePtr = std::shared_ptr<HttpExchange>;

constexpr milliseconds kPatience(20000);

// A client that sends exactly the bytes that it is given.
class Socket {
 public:
  explicit Socket(int port) : fd_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval timeout{.tv_sec = kPatience.count() / 1000};
    setsockopt(fd_, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(fd_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  }
  Socket(const Socket&) = delete;
  ~Socket() { close(fd_); }

  Socket& Send(std::string_view bytes) {
    EXPECT_EQ(send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
    return *this;
  }

  // With no marker, until the server closes.
  std::string ReadUntil(std::string_view marker = {}) {
    std::string bytes;
    for (char buffer[1 << 16]; marker.empty() || bytes.find(marker) == std::string::npos;) {
      const ssize_t size = recv(fd_, buffer, sizeof(buffer), 0);
      EXPECT_GE(size, marker.empty() ? 0 : 1) << bytes;
      if (size <= 0) break;
      bytes.append(buffer, size);
    }
    return bytes;
  }

 private:
  const int fd_;
};

std::string Post(std::string_view path, std::string_view body, std::string_view headers = "") {
  return Cat("POST ", path, " HTTP/1.1\r\n", headers, "Content-Length: ", body.size(), "\r\n\r\n",
             body);
}

class ServerTest : public ::testing::Test {
 protected:
  // POST /echo answers with its body in brackets, GET /path/... with its path, and POST /test as
  // `handle` sees fit.
  void Start(HttpOptions options = {}, std::function<void(ExchangePtr)> handle = nullptr) {
    const auto echo = [](const HttpRequest& request, const ExchangePtr& exchange) {
      exchange->Respond(
          {.body = Cat("[", request.method == "POST" ? request.body : request.path, "]")});
    };
    const auto screen = [](const HttpRequest& request) -> std::optional<HttpError> {
      if (request.header("x-key") != "wrong") return std::nullopt;
      return HttpError{401, "no"};
    };
    const auto test = [handle](const HttpRequest&, ExchangePtr exchange) {
      handle(std::move(exchange));
    };
    auto server = HttpServer::Start(
        std::move(options),
        {{"POST", "/echo", echo, screen}, {"GET", "/path/", echo}, {"POST", "/test", test}});
    ASSERT_TRUE(server.ok()) << server.status();
    server_ = *std::move(server);
  }

  int port() const { return server_->port(); }
  std::string Ask(std::string_view request) const {
    return Socket(port()).Send(request).ReadUntil();
  }

  // For what handlers use: it must outlive the server.
  std::promise<ExchangePtr> held_;
  std::promise<void> abandoned_;
  std::unique_ptr<HttpServer> server_;
};

TEST_F(ServerTest, AnswersPipelinedRequestsInOrderHoweverTheyAreCut) {
  Start();
  const std::string requests =
      Cat(Post("/echo", "one"), "GET /path/a%2Fb?c HTTP/1.1\r\n\r\nHEAD /path/x HTTP/1.1\r\n\r\n",
          "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\ntw\r\n1\r\no\r\n0\r\n\r\n",
          Post("/echo", "three", "Connection: close\r\n"));
  const std::string expected = Ask(requests);
  EXPECT_THAT(expected, ::testing::MatchesRegex(
                            R"(.*\[one\].*\[/path/a/b\].*Length: 9[^[]*\[two\].*\[three\])"));
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    Socket client(port());
    for (size_t sent = 0, size = 0; sent < requests.size(); sent += size) {
      size = 1 + random() % 24;
      client.Send(requests.substr(sent, size));
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    EXPECT_EQ(client.ReadUntil(), expected);
  }
}

TEST_F(ServerTest, AsksForTheBodyOnlyOfARequestThatItWouldTake) {
  Start({.max_body_bytes = 100});
  const std::string head = "POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: ";
  Socket client(port());
  EXPECT_EQ(client.Send(head + "2\r\n\r\n").ReadUntil("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  EXPECT_THAT(client.Send("hi").ReadUntil("]"), EndsWith("[hi]"));
  EXPECT_THAT(Ask(head + "101\r\n\r\n"), StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(Ask(head + "2\r\nX-Key: wrong\r\n\r\n"), StartsWith("HTTP/1.1 401"));
}

TEST_F(ServerTest, RefusesBadRequestsInOpenAisShape) {
  Start({.max_body_bytes = 1 << 20, .max_buffered_bytes = 1 << 18});
  const std::string chunked = "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  const std::pair<std::string, int> cases[] = {
      {"hello\r\n\r\n", 400},
      {"POST /echo HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400},
      {"POST /echo HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n", 400},
      {"GET /nothing HTTP/1.1\r\n\r\n", 404},
      {"GET /echo HTTP/1.1\r\n\r\n", 405},
      {Post("/echo", std::string(8 << 20, 'x')), 413},
      {chunked + "200000\r\nx", 413},
      {Post("/echo", std::string(1 << 19, 'x')), 429},
      {"GET /path/ HTTP/1.1\r\nX: " + std::string(1 << 16, 'x'), 431},
      {chunked + "1;" + std::string(1 << 16, 'x'), 431}};
  for (const auto& [request, status] : cases) {
    EXPECT_THAT(Ask(request),
                AllOf(StartsWith(Cat("HTTP/1.1 ", status)), HasSubstr(R"({"error":{"message":)")))
        << request.substr(0, 80);
  }
  // The refused bodies have given their share of the buffer back.
  EXPECT_THAT(Ask(Post("/echo", std::string(200000, 'x'), "Connection: close\r\n")),
              EndsWith("x]"));
}

TEST_F(ServerTest, TimesOutIdleAndHalfSentRequestsButNotSlowAnswers) {
  Start({.idle_timeout = milliseconds(500), .request_timeout = milliseconds(500)},
        [this](ExchangePtr exchange) { held_.set_value(std::move(exchange)); });
  Socket waiting(port());
  waiting.Send(Post("/test", ""));
  Socket idle(port());
  EXPECT_THAT(Ask("POST /echo HTTP/1.1\r\nContent-Length: 5\r\n\r\nab"),
              StartsWith("HTTP/1.1 408"));
  EXPECT_EQ(idle.ReadUntil(), "");
  held_.get_future().get()->Respond({.body = "late"});
  EXPECT_THAT(waiting.ReadUntil("late"), StartsWith("HTTP/1.1 200"));
}

TEST_F(ServerTest, NoticesAClientThatLeavesBeforeAnyAnswer) {
  Start({}, [this](const ExchangePtr& exchange) {
    exchange->OnAbandoned([this] { abandoned_.set_value(); });
  });
  Socket(port()).Send(Post("/test", "{}"));
  EXPECT_EQ(abandoned_.get_future().wait_for(kPatience), std::future_status::ready);
}

// Writes until the client is gone.
void Flood(const ExchangePtr& exchange, const std::shared_ptr<std::atomic<size_t>>& bytes) {
  exchange->Write(std::string(1 << 16, 'x'), [exchange, bytes] {
    *bytes += 1 << 16;
    Flood(exchange, bytes);
  });
}

TEST_F(ServerTest, AClientThatDoesNotReadHoldsUpOnlyItsOwnWriterAndIsDropped) {
  const auto bytes = std::make_shared<std::atomic<size_t>>(0);
  Start({.stall_timeout = milliseconds(500)}, [this, bytes](const ExchangePtr& exchange) {
    exchange->OnAbandoned([this] { abandoned_.set_value(); });
    exchange->BeginStream({});
    Flood(exchange, bytes);
  });
  Socket deaf(port());
  deaf.Send(Post("/test", ""));
  EXPECT_THAT(Ask("GET /path/ HTTP/1.0\r\n\r\n"), EndsWith("[/path/]"));
  ASSERT_EQ(abandoned_.get_future().wait_for(kPatience), std::future_status::ready);
  EXPECT_GT(*bytes, 0);
  EXPECT_LT(*bytes, 64 << 20);  // The kernel's buffers.
}

TEST_F(ServerTest, StillAnswersProbesWhenItsConnectionsAreUsedUp) {
  Start({.max_connections = 200}, [](const ExchangePtr& exchange) { exchange->BeginStream({}); });
  std::list<Socket> streams;
  for (int i = 0; i < 200; ++i)
    streams.emplace_back(port()).Send(Post("/test", "")).ReadUntil("200");
  EXPECT_THAT(Ask(Post("/echo", "")),
              AllOf(StartsWith("HTTP/1.1 429"), HasSubstr("Retry-After: 1")));
  EXPECT_THAT(Ask("GET /path/ HTTP/1.1\r\n\r\n"), StartsWith("HTTP/1.1 200"));
}

TEST_F(ServerTest, DrainingClosesIdleConnectionsAndFinishesStreams) {
  Start({}, [this](ExchangePtr exchange) { held_.set_value(std::move(exchange)); });
  Socket idle(port());
  idle.Send(Post("/echo", "")).ReadUntil("[]");
  Socket busy(port());
  busy.Send(Post("/test", ""));
  const ExchangePtr exchange = held_.get_future().get();
  const std::jthread draining([this] { server_->Drain(kPatience); });
  EXPECT_EQ(idle.ReadUntil(), "");
  exchange->BeginStream({});
  exchange->Write("", nullptr);
  exchange->Write("sixteen letters.", nullptr);
  exchange->EndStream();
  EXPECT_THAT(busy.ReadUntil(), EndsWith("close\r\n\r\n10\r\nsixteen letters.\r\n0\r\n\r\n"));
}

TEST_F(ServerTest, NamesWhatKeepsItFromStarting) {
  Start();
  EXPECT_THAT(HttpServer::Start({.port = port()}, {}).status().ToString(), HasSubstr("in use"));
  EXPECT_THAT(
      HttpServer::Start({.certificate_chain = "x", .private_key = "x"}, {}).status().ToString(),
      HasSubstr("certificate"));
}

}  // namespace
}  // namespace longleaf
