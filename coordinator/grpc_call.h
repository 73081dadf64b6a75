// One call of the public gRPC service, as bytes.
//
// Every method is served as a stream in both directions, which looks the same on the wire. gRPC
// then reads no message until it is asked to, so a caller without a key is turned away unread.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <functional>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/call.h"

namespace longleaf {

class GrpcCall;

// The calls that gRPC has not done with. Any thread may call.
class OpenCalls {
 public:
  // Cancels those that have waited for their clients since before `time`.
  void CancelStalled(absl::Time time);
  // Blocks until there is none, or for `timeout`.
  void AwaitNone(absl::Duration timeout);

 private:
  friend class GrpcCall;

  absl::Mutex mutex_;
  absl::flat_hash_set<GrpcCall*> calls_;
};

// Owns itself, until some time after End. One read or write at a time, from any thread.
class GrpcCall final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  using Message = google::protobuf::Message;

  GrpcCall(grpc::CallbackServerContext& context, OpenCalls& open);

  // `done` gets false after the client's last message, or CANCELLED if the client has left.
  void Read(Message& message, Done<bool> done);
  // A write that fails cancels the work.
  void Write(const Message& message, std::function<void()> done);
  void End(const absl::Status& status);
  void EndWith(const Message& response);

  // Cancels `work`, which may be null, when the client leaves. Only from a callback of Read or from
  // the method's handler, which keep the call alive even if the work has ended it.
  void Follow(std::shared_ptr<Call> work);

 private:
  friend class OpenCalls;

  void Serialize(const Message& message);
  void SetWaiting(bool waiting);
  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override;
  void OnCancel() override;
  void OnDone() override;

  grpc::CallbackServerContext& context_;
  OpenCalls& open_;
  grpc::ByteBuffer incoming_;
  grpc::ByteBuffer outgoing_;
  Message* target_ = nullptr;
  Done<bool> on_read_;
  std::function<void()> on_written_;

  absl::Mutex mutex_;
  std::shared_ptr<Call> work_;
  bool cancelled_ = false;
  absl::Time waiting_since_ = absl::InfiniteFuture();
};

}  // namespace longleaf
