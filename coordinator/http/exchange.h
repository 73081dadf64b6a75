// What a route sees of HTTP: a request, and a handle through which to answer it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace longleaf {

struct HttpRequest {
  std::string method;
  std::string path;                                         // Decoded, without the query.
  std::map<std::string, std::string> query;                 // Decoded.
  std::map<std::string, std::string, std::less<>> headers;  // By lower-case name.
  std::string body;

  // Empty if absent.
  std::string_view header(std::string_view name) const;
};

// Values hold no line breaks.
using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  HttpHeaders headers;
  std::string body;
};

struct HttpError {
  int status;
  std::string message;
  std::string param;      // The request's field at fault, if there is one.
  int retry_seconds = 1;  // Sent with 429 and 503.
  HttpHeaders headers;
};

enum class ErrorShape : uint8_t { kOpenAi, kAnthropic };

HttpResponse ErrorResponse(const HttpError& error, ErrorShape shape = ErrorShape::kOpenAi);

// One request's answer: either Respond, or BeginStream, any number of Writes and EndStream.
// Any thread may call and nothing blocks. Callbacks run on the server's I/O thread, never inside
// a call, and must not block. Once the client or the server is gone, calls do nothing.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  virtual void Respond(HttpResponse response) = 0;

  virtual void BeginStream(HttpResponse head) = 0;
  // `on_sent` runs when the socket has taken the data, and never if the client leaves first. A
  // writer that waits for it holds a slow reader's stream in bounded memory.
  virtual void Write(std::string data, std::function<void()> on_sent) = 0;
  virtual void EndStream() = 0;

  // Runs `callback` if the connection closes, or has closed, before the answer is complete.
  virtual void OnAbandoned(std::function<void()> callback) = 0;

  // Runs slow work on the server's pool, unless the client has left.
  virtual void Offload(std::function<void()> work) = 0;
};

}  // namespace longleaf
