// A coordinator in front of fake workers, with a checkpoint whose tokens are bytes.
#pragma once

#include <prometheus/registry.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "coordinator/contexts/operation.h"
#include "coordinator/coordinator.h"
#include "tests/coordinator/fake_worker.h"

namespace longleaf {

// The ids after the 256 bytes.
enum SpecialToken : uint16_t { kBos = 256, kTurnStart, kTurnEnd, kEndOfText, kCallStart, kCallEnd };

std::vector<int32_t> Bytes(std::string_view text);

// Stops the test if the text is malformed.
void ParseInto(const std::string& text, google::protobuf::Message& message);

// A message from its text format.
struct Proto {
  template <class Message>
    requires std::derived_from<Message, google::protobuf::Message>
  operator Message() const {  // NOLINT(google-explicit-constructor)
    Message message;
    ParseInto(text, message);
    return message;
  }

  std::string text;
};

// Polls for up to ten seconds.
bool Eventually(const std::function<bool()>& condition);

using Pieces = std::shared_ptr<Stream<v1::GenerateResponse>>;
absl::StatusOr<std::optional<v1::GenerateResponse>> ReadPiece(const Pieces& stream);
// Folds pieces into `whole` until its first choice has `length` bytes of text, or the stream ends.
absl::Status ReadUntil(const Pieces& stream, v1::GenerateResponse& whole, size_t length = SIZE_MAX);

class Rig {
 public:
  Rig();
  ~Rig();

  FakeWorker& AddWorker();
  // Replaces the coordinator. Start also waits until all workers are ready.
  absl::Status Create();
  void Start(int more_workers = 1);

  absl::StatusOr<v1::GenerateResponse> Generate(v1::GenerateRequest request, Caller caller = {});
  int CountGroups(v1::Group::State state) const;
  // The sum of a counter or gauge, or a histogram's count, over the series with this label value.
  double Metric(const std::string& name, const std::string& label = "") const;

  std::filesystem::path folder;
  std::string fingerprint;
  CoordinatorOptions options;
  std::vector<std::unique_ptr<FakeWorker>> workers;
  std::unique_ptr<prometheus::Registry> registry;
  std::unique_ptr<Coordinator> coordinator;
};

}  // namespace longleaf
