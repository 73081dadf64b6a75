#pragma once

#include <functional>

namespace longleaf::cli {

// Hands SIGINT and SIGTERM to a thread of their own. Call it once, before any other thread starts.
void WatchSignals();

// While it is the innermost one, `handler` gets those signals, on an ordinary thread. With none,
// they end the process as usual. The destructor waits for a handler that is running.
class SignalScope {
 public:
  explicit SignalScope(std::function<void(int)> handler);
  ~SignalScope();
  SignalScope(const SignalScope&) = delete;
  SignalScope& operator=(const SignalScope&) = delete;

 private:
  std::function<void(int)> outer_;
};

}  // namespace longleaf::cli
