#include "coordinator/grpc_call.h"

#include <utility>

#include "absl/time/clock.h"
#include "coordinator/wire.h"
#include "proto/channel.h"

namespace longleaf {

void OpenCalls::CancelStalled(absl::Time time) {
  const absl::MutexLock lock(&mutex_);
  for (GrpcCall* call : calls_) {
    absl::ReleasableMutexLock own_lock(&call->mutex_);
    if (call->waiting_since_ >= time) continue;
    own_lock.Release();
    call->context_.TryCancel();
  }
}

void OpenCalls::AwaitNone(absl::Duration timeout) {
  const auto none = [this] { return calls_.empty(); };
  const absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&none), timeout);
}

GrpcCall::GrpcCall(grpc::CallbackServerContext& context, OpenCalls& open)
    : context_(context), open_(open) {
  const absl::MutexLock lock(&open_.mutex_);
  open_.calls_.insert(this);
}

void GrpcCall::Read(Message& message, Done<bool> done) {
  target_ = &message;
  on_read_ = std::move(done);
  SetWaiting(true);
  StartRead(&incoming_);
}

void GrpcCall::OnReadDone(bool ok) {
  SetWaiting(false);
  const Done<bool> done = std::exchange(on_read_, nullptr);
  if (!ok) {
    return context_.IsCancelled() ? done(absl::CancelledError("the client has left")) : done(false);
  }
  grpc::Slice bytes;
  absl::Status status = FromGrpc(incoming_.DumpToSingleSlice(&bytes));
  incoming_.Clear();
  if (status.ok()) {
    status = ParseRequest({reinterpret_cast<const char*>(bytes.begin()), bytes.size()}, *target_);
  }
  bytes = {};
  status.ok() ? done(true) : done(status);
}

void GrpcCall::Serialize(const Message& message) {
  const grpc::Slice bytes(message.ByteSizeLong());
  message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(bytes.begin()));
  outgoing_ = grpc::ByteBuffer(&bytes, 1);
  SetWaiting(true);
}

void GrpcCall::Write(const Message& message, std::function<void()> done) {
  on_written_ = std::move(done);
  Serialize(message);
  StartWrite(&outgoing_);
}

void GrpcCall::OnWriteDone(bool ok) {
  SetWaiting(false);
  if (!ok) OnCancel();
  std::exchange(on_written_, nullptr)();
}

void GrpcCall::EndWith(const Message& response) {
  Serialize(response);
  StartWriteAndFinish(&outgoing_, {}, grpc::Status::OK);
}

// What a status carries goes into the trailers, and its field also in front of its message.
void GrpcCall::End(const absl::Status& status) {
  if (const auto wait = RetryHintOf(status)) {
    context_.AddTrailingMetadata("grpc-retry-pushback-ms", Cat(absl::ToInt64Milliseconds(*wait)));
  }
  const std::string field = FieldOf(status);
  if (!field.empty()) context_.AddTrailingMetadata("longleaf-field", field);
  Finish(ToGrpc(field.empty() ? status : Annotate(status, field)));
}

void GrpcCall::Follow(std::shared_ptr<Call> work) {
  absl::ReleasableMutexLock lock(&mutex_);
  work_ = work;
  const bool cancelled = cancelled_;
  lock.Release();
  if (work && cancelled) work->Cancel();
}

void GrpcCall::OnCancel() {
  absl::ReleasableMutexLock lock(&mutex_);
  cancelled_ = true;
  const std::shared_ptr<Call> work = work_;
  lock.Release();
  if (work) work->Cancel();
}

void GrpcCall::SetWaiting(bool waiting) {
  const absl::MutexLock lock(&mutex_);
  waiting_since_ = waiting ? absl::Now() : absl::InfiniteFuture();
}

void GrpcCall::OnDone() {
  {
    const absl::MutexLock lock(&open_.mutex_);
    open_.calls_.erase(this);
  }
  delete this;
}

}  // namespace longleaf
