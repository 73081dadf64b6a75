// A group's leader without a model: the real protocol over a real port, following a script.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/channel.h"
#include "proto/worker.pb.h"

namespace longleaf {

struct Script {
  // The answer's tokens. Past their end come letters that follow from the seed, the choice and all
  // tokens so far, so a sequence that is resumed wrongly goes astray.
  std::vector<int32_t> reply;
  int tokens_per_update = 1;
  // Every request gets this.
  absl::Status refusal;
  // With this many tokens out, a stream waits until the script changes.
  int hold_at = -1;
  // With this many out, it ends with `failure`, and the group forms anew.
  int fail_at = -1;
  absl::Status failure = absl::UnavailableError("rank 1 was lost");
  // Or it fails when it has read this much of the prompt.
  int fail_in_prompt_at = -1;
};

// Any thread may call.
class FakeWorker {
 public:
  static constexpr int kPageTokens = 16;
  static constexpr int kPageBytes = 1000;

  explicit FakeWorker(const std::string& config_fingerprint,
                      const std::string& address = "127.0.0.1:0", const TlsOptions& tls = {});
  // Drops its connections.
  ~FakeWorker();

  int port() const;
  std::string address() const;
  std::shared_ptr<grpc::Channel> InProcessChannel();

  void Play(Script script);
  void EditState(const std::function<void(internal::GroupState&)>& edit);
  void SetSilent(bool silent);
  void DropCache();

  struct Tally {
    std::vector<internal::SequenceRequest> requests;  // The first thousand.
    int open_streams = 0;
    int64_t tokens_sent = 0;
    int64_t tokens_computed = 0;  // Of prompts.
    int pages_imported = 0;
    int wrong_pages = 0;  // Imported, but not what the tokens would give.
    int kept_pages = 0;
    std::string import_salt;
    bool had_deadline = false;
  };
  Tally tally() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
  RunningServer running_;
};

}  // namespace longleaf
