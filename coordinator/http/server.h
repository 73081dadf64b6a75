// An HTTP/1.1 server whose connections all share one I/O thread.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/http/exchange.h"

namespace longleaf {

struct Route {
  std::string method;  // A GET route answers HEAD too.
  std::string path;    // One that ends in '/' matches all below it.
  // A GET is handled on the I/O thread and must not block; anything else on a pool.
  std::function<void(HttpRequest, std::shared_ptr<HttpExchange>)> handle;
  // Optional. May refuse a request from its headers, on the I/O thread, before its body is read.
  std::function<std::optional<HttpError>(const HttpRequest&)> screen;
  // Of the server's own refusals, at this path and below it.
  ErrorShape error_shape = ErrorShape::kOpenAi;
};

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 0;  // 0 picks a free one.
  // PEM text. Both, or neither for plain HTTP.
  std::string certificate_chain;
  std::string private_key;

  size_t max_body_bytes = size_t{64} << 20;
  size_t max_buffered_bytes = size_t{1} << 30;  // All bodies that are being read or handled.
  size_t max_connections = 10000;               // Further ones are served a single GET, for probes.

  std::chrono::milliseconds idle_timeout = std::chrono::seconds(75);
  // From a request's first byte to its last, plus a second for each 64 KiB.
  std::chrono::milliseconds request_timeout = std::chrono::seconds(30);
  // For a client that takes no byte of its answer.
  std::chrono::milliseconds stall_timeout = std::chrono::minutes(10);
};

class HttpServer {
 public:
  static constexpr size_t kMaxHeaderBytes = 32 << 10;

  // Fails if the port cannot be had or the certificate is unusable.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(HttpOptions options,
                                                           std::vector<Route> routes);
  // Cuts off whatever is still open, and waits for the handlers that are running.
  virtual ~HttpServer() = default;

  virtual int port() const = 0;

  // Stops listening, and waits up to `grace` for the answers under way to be sent.
  virtual void Drain(std::chrono::milliseconds grace) = 0;
};

}  // namespace longleaf
