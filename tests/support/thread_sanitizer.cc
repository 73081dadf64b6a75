// Debian builds Abseil and gRPC without ThreadSanitizer, which therefore sees none of the order
// that they provide. Under the `tsan` preset, every program has these definitions in front of the
// libraries' own. Each announces what the real one guarantees, or does its work in plain sight.
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpcpp/support/server_callback.h>
#include <sanitizer/tsan_interface.h>

#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

#define REAL(symbol)                                    \
  [] {                                                  \
    static void* const real = dlsym(RTLD_NEXT, symbol); \
    return real;                                        \
  }()
#define REAL_C(name) reinterpret_cast<decltype(&name)>(REAL(#name))
#define REAL_ABSL(mangled) REAL("_ZN4absl7debian3" mangled)

namespace {

// A method takes its object as a first argument, and a reference as a pointer.
template <class Result, class... Arguments>
Result Call(void* function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

template <class Result, class... Arguments>
Result CallAndAcquire(const void* object, void* function, Arguments... arguments) {
  const absl::Cleanup acquire = [&] { __tsan_acquire(const_cast<void*>(object)); };
  return Call<Result>(function, arguments...);
}

// Abseil evaluates a condition under the lock, on any thread, between the calls that we see.
template <class Result, class... Deadline>
Result WaitUntil(void* function, absl::Mutex* mutex, const absl::Condition& condition,
                 Deadline... deadline) {
  const auto evaluate = [&] {
    __tsan_acquire(mutex);
    const bool holds = condition.Eval();
    __tsan_release(mutex);
    return holds;
  };
  const absl::Condition announced(&evaluate);
  __tsan_release(mutex);
  return CallAndAcquire<Result>(mutex, function, mutex, &announced, deadline...);
}

// Stands for all that was set up before a server started, which its handlers may use.
char server_start;

grpc_event Completed(grpc_event event) {
  if (event.type == GRPC_OP_COMPLETE) {
    __tsan_acquire(event.tag);
    __tsan_acquire(&server_start);
  }
  return event;
}

}  // namespace

namespace absl {

void Mutex::Lock() { CallAndAcquire<void>(this, REAL_ABSL("5Mutex4LockEv"), this); }

bool Mutex::TryLock() {
  const bool locked = Call<bool>(REAL_ABSL("5Mutex7TryLockEv"), this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void Mutex::Unlock() {
  __tsan_release(this);
  Call<void>(REAL_ABSL("5Mutex6UnlockEv"), this);
}

// The library turns a timeout into a deadline, and so comes here too.
void Mutex::Await(const Condition& cond) {
  WaitUntil<void>(REAL_ABSL("5Mutex5AwaitERKNS0_9ConditionE"), this, cond);
}

bool Mutex::AwaitWithDeadline(const Condition& cond, Time deadline) {
  return WaitUntil<bool>(REAL_ABSL("5Mutex17AwaitWithDeadlineERKNS0_9ConditionENS0_4TimeE"), this,
                         cond, deadline);
}

void Mutex::LockWhen(const Condition& cond) {
  Lock();
  Await(cond);
}

bool Mutex::LockWhenWithDeadline(const Condition& cond, Time deadline) {
  Lock();
  return AwaitWithDeadline(cond, deadline);
}

void CondVar::Wait(Mutex* mu) {
  __tsan_release(mu);
  CallAndAcquire<void>(mu, REAL_ABSL("7CondVar4WaitEPNS0_5MutexE"), this, mu);
}

bool CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  __tsan_release(mu);
  return CallAndAcquire<bool>(mu, REAL_ABSL("7CondVar16WaitWithDeadlineEPNS0_5MutexENS0_4TimeE"),
                              this, mu, deadline);
}

// The library's waits skip the lock once the flag is set.
void Notification::WaitForNotification() const {
  WaitForNotificationWithDeadline(InfiniteFuture());
}

bool Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  return WaitForNotificationWithDeadline(Now() + timeout);
}

bool Notification::WaitForNotificationWithDeadline(Time deadline) const {
  const MutexLock lock(&mutex_);
  return mutex_.AwaitWithDeadline(Condition(this, &Notification::HasBeenNotified), deadline);
}

void Status::UnrefNonInlined(uintptr_t rep) {
  status_internal::StatusRep* shared = RepToPointer(rep);
  if (shared->ref.fetch_sub(1, std::memory_order_acq_rel) == 1) delete shared;
}

}  // namespace absl

// The library's version drops its reference to the call with an atomic that is not seen.
void grpc::internal::ServerCallbackCall::CallOnCancel(ServerReactor* reactor) {
  if (reactor->InternalInlineable()) return reactor->OnCancel();
  Ref();
  std::thread([this, reactor] {
    reactor->OnCancel();
    MaybeDone();
  }).detach();
}

// An operation starts and ends before its tag leaves the queue, from which callbacks are run too.
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  __tsan_release(tag);
  return REAL_C(grpc_call_start_batch)(call, ops, nops, tag, reserved);
}

struct grpc_cq_completion;
void grpc_cq_end_op(grpc_completion_queue* cq, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* argument,
                    grpc_cq_completion* storage, bool internal) {
  __tsan_release(tag);
  Call<void>(REAL("_Z14grpc_cq_end_opP21grpc_completion_queuePvN4absl7debian36StatusEPFvS1_P18"
                  "grpc_cq_completionES1_S6_b"),
             cq, tag, &error, done, argument, storage, internal);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  return Completed(REAL_C(grpc_completion_queue_next)(cq, deadline, reserved));
}

void grpc_server_start(grpc_server* server) {
  __tsan_release(&server_start);
  REAL_C(grpc_server_start)(server);
}

// These libraries guard their own memory with atomics. A rule hides only the calls that its library
// makes itself, such as to memcpy and free, and nothing in the code that it calls back.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libabsl_graphcycles_internal.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_strerror.so\n"
         "called_from_lib:libabsl_time_zone.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgrpc++.so\n";
}
