// Debian's Abseil is built without ThreadSanitizer, which would take all that an absl::Mutex guards
// for a race. The linker sends the engine's calls here instead (--wrap), to announce the ordering.
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

#define REAL(symbol) asm("__real__ZN4absl7debian3" symbol)
#define WRAP(symbol) asm("__wrap__ZN4absl7debian3" symbol)
#define AWAIT "5Mutex17AwaitWithDeadlineERKNS0_9ConditionENS0_4TimeE"

namespace longleaf {

using absl::Condition;
using absl::CondVar;
using absl::Mutex;

void RealLock(Mutex*) REAL("5Mutex4LockEv");
void Lock(Mutex*) WRAP("5Mutex4LockEv");
void Lock(Mutex* mutex) {
  RealLock(mutex);
  __tsan_acquire(mutex);
}

void RealUnlock(Mutex*) REAL("5Mutex6UnlockEv");
void Unlock(Mutex*) WRAP("5Mutex6UnlockEv");
void Unlock(Mutex* mutex) {
  __tsan_release(mutex);
  RealUnlock(mutex);
}

void RealWait(CondVar*, Mutex*) REAL("7CondVar4WaitEPNS0_5MutexE");
void Wait(CondVar*, Mutex*) WRAP("7CondVar4WaitEPNS0_5MutexE");
void Wait(CondVar* variable, Mutex* mutex) {
  __tsan_release(mutex);
  RealWait(variable, mutex);
  __tsan_acquire(mutex);
}

bool RealAwait(Mutex*, const Condition&, absl::Time) REAL(AWAIT);
bool Await(Mutex*, const Condition&, absl::Time) WRAP(AWAIT);
bool Await(Mutex* mutex, const Condition& condition, absl::Time deadline) {
  // Abseil evaluates a condition under the lock, on any thread, between the calls that we see.
  const auto announced = [&] {
    __tsan_acquire(mutex);
    const bool holds = condition.Eval();
    __tsan_release(mutex);
    return holds;
  };
  __tsan_release(mutex);
  const bool holds = RealAwait(mutex, Condition(&announced), deadline);
  __tsan_acquire(mutex);
  return holds;
}

}  // namespace longleaf
