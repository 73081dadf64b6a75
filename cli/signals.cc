#include "cli/signals.h"

#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

namespace longleaf::cli {
namespace {

struct Current {
  std::mutex mutex;
  std::function<void(int)> handler;
};

// Never destroyed, since its thread runs until the process ends.
Current& TheCurrent() {
  static auto* const current = new Current;
  return *current;
}

void Deliver(int number, const sigset_t& watched) {
  const std::lock_guard lock(TheCurrent().mutex);
  if (TheCurrent().handler) return TheCurrent().handler(number);
  std::signal(number, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &watched, nullptr);
  std::raise(number);
  std::_Exit(128 + number);  // A container's first process ignores default actions.
}

}  // namespace

void WatchSignals() {
  sigset_t watched;
  sigemptyset(&watched);
  sigaddset(&watched, SIGINT);
  sigaddset(&watched, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &watched, nullptr);
  std::thread([watched] {
    for (int number = 0; sigwait(&watched, &number) == 0;) Deliver(number, watched);
  }).detach();
}

SignalScope::SignalScope(std::function<void(int)> handler) {
  const std::lock_guard lock(TheCurrent().mutex);
  outer_ = std::exchange(TheCurrent().handler, std::move(handler));
}

SignalScope::~SignalScope() {
  const std::lock_guard lock(TheCurrent().mutex);
  TheCurrent().handler = std::move(outer_);
}

}  // namespace longleaf::cli
