#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "worker/grammar/compiler.h"
#include "worker/grammar/trial.h"

namespace longleaf {

// Compiles grammars on threads of its own, each after a trial, and remembers the latest results.
// It costs nothing until it is first asked. Any thread may call.
class GrammarCache {
 public:
  using Result = absl::StatusOr<std::shared_ptr<const Grammar>>;
  using Receiver = std::function<void(const Result&)>;

  explicit GrammarCache(TokenReader read_tokens) : read_tokens_(std::move(read_tokens)) {}
  // Receivers that still wait are not called.
  ~GrammarCache();

  // Calls `receiver`, now or from another thread, unless it is gone by then. It must be quick and
  // must not call the cache. `vocabulary` is the model's, and the same in every call.
  void Get(const std::string& tag, int vocabulary, const std::string& tenant,
           const std::shared_ptr<Receiver>& receiver);

 private:
  struct Entry {
    std::string tag;
    std::string tenant;
    std::vector<std::weak_ptr<Receiver>> receivers;
    std::optional<Result> result;
    size_t bytes = 0;
  };
  using Entries = std::list<Entry>;

  void Work(int vocabulary);
  // Moves an entry from `waiting_` to `compiling_`, if one may start.
  std::optional<Entries::iterator> Next() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result Compile(const std::string& tag, int vocabulary);
  absl::Status Try(const std::string& tag);
  void Finish(Entries::iterator entry, Result result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Entries::iterator Erase(Entries& list, Entries::iterator entry);

  const TokenReader read_tokens_;
  std::once_flag loaded_;
  absl::StatusOr<TokenTexts> tokens_;
  std::optional<GrammarCompiler> compiler_;

  absl::Mutex mutex_;
  absl::CondVar changed_;
  Entries waiting_;
  Entries compiling_;
  Entries finished_;  // The one used longest ago is first.
  absl::flat_hash_map<std::string_view, Entries::iterator> by_tag_;
  size_t bytes_ = 0;
  // The last is taken first, since it has the most rules compiled.
  std::vector<std::unique_ptr<TrialProcess>> idle_trials_;
  std::vector<const TrialProcess*> busy_trials_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace longleaf
