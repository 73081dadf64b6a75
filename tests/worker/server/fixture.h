// Workers on a tiny random model, and a coordinator's view of them.
#pragma once

#include <gmock/gmock.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>

#include "absl/time/clock.h"
#include "base/check.h"
#include "base/status.h"
#include "proto/worker.grpc.pb.h"
#include "worker/server/metrics.h"
#include "worker/server/worker.h"

namespace longleaf {

MATCHER_P2(IsError, code, text, "") {
  return arg.code() == code && StdView(arg.message()).find(text) != std::string_view::npos;
}

inline bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

inline std::string Loopback(int port) { return JoinHostPort("127.0.0.1", port); }

inline internal::SequenceRequest Ask(int max_tokens, int prompt_tokens = 10) {
  internal::SequenceRequest request;
  for (int i = 0; i < prompt_tokens; ++i) request.add_tokens(i * 7 % 300);
  request.set_max_tokens(max_tokens);
  request.mutable_sampling()->set_seed(1);
  return request;
}

// One call of Generate, read on demand. Without a port there is no buffer between its two ends, so
// a long sequence that is not read stays open.
class Stream {
 public:
  Stream(const std::shared_ptr<grpc::Channel>& channel, const internal::SequenceRequest& request,
         absl::Duration limit = absl::Seconds(60)) {
    context_.set_deadline(absl::ToChronoTime(absl::Now() + limit));
    reader_ = internal::Worker::NewStub(channel)->Generate(&context_, request);
  }

  bool ReadUntil(size_t count) {
    for (internal::SequenceUpdate update; tokens.size() < count; last = update) {
      if (!reader_->Read(&update)) return false;
      for (const internal::ScoredToken& token : update.tokens()) tokens.push_back(token.id());
    }
    return true;
  }

  absl::Status Finish() {
    ReadUntil(SIZE_MAX);
    return FromGrpc(reader_->Finish());
  }

  void Cancel() { context_.TryCancel(); }

  std::vector<int> tokens;
  internal::SequenceUpdate last;

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReader<internal::SequenceUpdate>> reader_;
};

inline std::vector<int> Generate(const Worker& worker, const internal::SequenceRequest& request) {
  Stream stream(worker.channel(), request);
  EXPECT_EQ(stream.Finish(), absl::OkStatus());
  return stream.tokens;
}

inline internal::GroupState StateOf(const Worker& worker) {
  grpc::ClientContext context;
  const auto reader = internal::Worker::NewStub(worker.channel())->Watch(&context, {});
  internal::GroupState state;
  EXPECT_TRUE(reader->Read(&state));
  context.TryCancel();
  reader->Finish();
  return state;
}

class WorkerFixture : public testing::Test {
 protected:
  static constexpr int kLong = 1500;  // More tokens than a sequence gets ahead of its reader.

  WorkerFixture() {
    std::string folder = testing::TempDir() + "longleaf-XXXXXX";
    LONGLEAF_CHECK(mkdtemp(folder.data()) != nullptr);
    options_.model = folder;
    std::ofstream(options_.model / "config.json") << R"({
      "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 320,
      "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1,
      "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096,
      "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "tie_word_embeddings": false})";
  }
  ~WorkerFixture() override { std::filesystem::remove_all(options_.model); }

  std::unique_ptr<Worker> Start(const MemberOptions& member) const {
    auto worker = Worker::Start(options_, member);
    EXPECT_EQ(worker.status(), absl::OkStatus());
    return std::move(worker).value();
  }

  // A whole group in this process.
  std::unique_ptr<Worker> StartReady(MemberOptions member = {}) {
    member.metrics = &metrics_;
    auto worker = Start(member);
    EXPECT_EQ(worker->WaitUntilReady(), absl::OkStatus());
    return worker;
  }

  // A histogram gives its count.
  double Metric(const std::string& name, const std::string& group = "0") const {
    for (const prometheus::MetricFamily& family : metrics_.Collect()) {
      if (family.name != "longleaf_" + name) continue;
      for (const prometheus::ClientMetric& sample : family.metric) {
        if (sample.label.back().value != group) continue;
        if (family.type == prometheus::MetricType::Histogram) return sample.histogram.sample_count;
        return family.type == prometheus::MetricType::Gauge ? sample.gauge.value
                                                            : sample.counter.value;
      }
    }
    ADD_FAILURE() << "no metric " << name;
    return -1;
  }

  WorkerOptions options_{.random_weights = true,
                         .device = Device::kCpu,
                         .device_kv = int64_t{16} << 20,
                         .draft = {.kind = DrafterKind::kNone}};
  WorkerMetrics metrics_{"longleaf_"};
};

}  // namespace longleaf
