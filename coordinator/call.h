// What the coordinator's calls have in common, whichever transport brought them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "proto/longleaf.pb.h"

namespace longleaf {

struct Caller {
  // From Coordinator::Authenticate. Contexts and cached prefixes belong to it.
  std::string tenant;
  // For logs. One that is empty, long or not printable ASCII is replaced.
  std::string request_id;
  // W3C Trace Context; dropped if malformed.
  std::string traceparent;
  absl::Time deadline = absl::InfiniteFuture();
  // Whether its requests' priority also counts against other tenants. The coordinator sets it.
  bool has_global_priority = false;
};

// Called exactly once, on any thread, perhaps before the call that took it returns. It must not
// block, and may call back into the coordinator.
template <class T>
using Done = std::function<void(absl::StatusOr<T>)>;

// Work in progress. Any thread may call.
class Call {
 public:
  virtual ~Call() = default;
  // Ends the work with CANCELLED, unless it has ended. Dropping the handle does not, so cancel a
  // stream that you will not read to its end.
  virtual void Cancel() = 0;
};

// Pieces that the reader pulls. When it stops pulling, the work pauses in bounded memory.
template <class T>
class Stream : public Call {
 public:
  // Gives the next piece, or nullopt after the last, or the error that ends the stream. One at a
  // time.
  virtual void Read(Done<std::optional<T>> done) = 0;
};

// Pieces that the writer pushes, one at a time, and then a result.
template <class Piece, class Result>
class Upload : public Call {
 public:
  // After an error, the upload has ended.
  virtual void Write(Piece piece, std::function<void(absl::Status)> done) = 0;
  virtual void Finish(Done<Result> done) = 0;
};

// Adds a stream's next piece to what came before it. Whole answers are made this way too.
void Fold(v1::GenerateResponse piece, v1::GenerateResponse& whole);

// Records which field of the request is at fault, as a path such as "sampling.top_p" or
// "chat.messages". The message does not repeat it, since each transport has its own names.
absl::Status WithField(absl::Status status, std::string_view field);
// Empty if the error is about no one field.
std::string FieldOf(const absl::Status& status);

template <class... Pieces>
absl::Status InvalidField(std::string_view field, const Pieces&... pieces) {
  return WithField(InvalidArgument(pieces...), field);
}

// Overload and unavailability say when another try is worthwhile.
absl::Status WithRetryHint(absl::Status status, absl::Duration wait);
std::optional<absl::Duration> RetryHintOf(const absl::Status& status);

}  // namespace longleaf
