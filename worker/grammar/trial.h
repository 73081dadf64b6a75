// Some grammars take xgrammar hours, all memory or the whole stack to compile, and the hook by
// which a Matcher breaks off a mask bounds none of that. So each new grammar is first compiled in a
// process that can be lost. The worker then compiles it again, which takes a tenth of the time that
// reading the other's result would.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "worker/grammar/compiler.h"

namespace longleaf {

// The process is this program again, with this last argument. Its main must then call RunTrials.
inline constexpr char kTrialArgument[] = "--internal-grammar-trials";

// Answers on standard input, which is a socket, until that closes. Returns the exit status.
int RunTrials();

class TrialProcess {
 public:
  static absl::StatusOr<std::unique_ptr<TrialProcess>> Start(const TokenTexts& tokens);
  TrialProcess(const TrialProcess&) = delete;
  TrialProcess& operator=(const TrialProcess&) = delete;
  ~TrialProcess();

  // INVALID_ARGUMENT if the grammar is malformed or passes a limit, and INTERNAL if the process was
  // lost for another reason.
  absl::Status Try(const std::string& tag);
  bool alive() const;
  // Makes Try return. Any thread may call.
  void Abort() const;

 private:
  TrialProcess(pid_t pid, int socket) : pid_(pid), socket_(socket) {}

  const pid_t pid_;
  const int socket_;
};

}  // namespace longleaf
