#include "tests/coordinator/rig.h"

#include <google/protobuf/text_format.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/check.h"
#include "base/log.h"
#include "proto/protocol.h"

namespace longleaf {
namespace {

constexpr char kTemplate[] =
    R"(<s>{% if tools %}{{ tools | tojson }} Use <tool_call>{"name": .., "arguments": ..}{% endif %})"
    R"({% for m in messages %}<|start|>{{ m.role }}:{{ m.content }})"
    R"({% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %})"
    R"({% if m.tool_call_id %}#{{ m.tool_call_id }}{% endif %}<|end|>;{% endfor %})"
    R"({% if add_generation_prompt %}<|start|>assistant:)"
    R"({% if think %}<think>{% endif %}{% endif %})";

std::string TokenizerJson() {
  std::vector<std::string> vocabulary;
  for (int byte = 0, unprintable = 256; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    vocabulary.push_back(
        absl::StrFormat(R"("\u%04x": %d)", printable ? byte : unprintable++, byte));
  }
  std::vector<std::string> added;
  for (const char* token : {"<s>", "<|start|>", "<|end|>", "</s>", "<tool_call>", "</tool_call>"}) {
    added.push_back(absl::StrFormat(R"({"id": %d, "content": "%s", "special": true})",
                                    kBos + added.size(), token));
  }
  return absl::StrFormat(
      R"({"model": {"type": "BPE", "vocab": {%s}, "merges": []}, "added_tokens": [%s],
          "pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"},
          "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [256]}},
                             "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}]}})",
      absl::StrJoin(vocabulary, ","), absl::StrJoin(added, ","));
}

}  // namespace

std::vector<int32_t> Bytes(std::string_view text) {
  std::vector<int32_t> tokens;
  for (const char byte : text) tokens.push_back(static_cast<uint8_t>(byte));
  return tokens;
}

void ParseInto(const std::string& text, google::protobuf::Message& message) {
  LONGLEAF_CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
}

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(10);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return true;
}

absl::StatusOr<std::optional<v1::GenerateResponse>> ReadPiece(const Pieces& stream) {
  return Await<absl::StatusOr<std::optional<v1::GenerateResponse>>>(
      [&](auto done) { stream->Read(done); });
}

absl::Status ReadUntil(const Pieces& stream, v1::GenerateResponse& whole, size_t length) {
  while (whole.choices().empty() || whole.choices(0).text().size() < length) {
    ASSIGN_OR_RETURN(auto piece, ReadPiece(stream));
    if (!piece) break;
    Fold(*std::move(piece), whole);
  }
  return absl::OkStatus();
}

Rig::Rig() {
  ConfigureLogs(Severity::kError, LogFormat::kText);
  std::string name = std::filesystem::temp_directory_path() / "longleaf-XXXXXX";
  folder = mkdtemp(name.data());
  std::ofstream(folder / "config.json")
      << R"({"model_type": "llama", "vocab_size": 320, "eos_token_id": 259})";
  std::ofstream(folder / "generation_config.json")
      << R"({"eos_token_id": [258], "temperature": 0.5, "top_k": 20})";
  std::ofstream(folder / "tokenizer.json") << TokenizerJson();
  std::ofstream(folder / "chat_template.jinja") << kTemplate << "{# think> #}";
  fingerprint = ConfigFingerprint(folder).value();
  options.model = folder;
  options.model_name = "tiny";
}

Rig::~Rig() {
  coordinator.reset();
  std::filesystem::remove_all(folder);
}

FakeWorker& Rig::AddWorker() {
  FakeWorker& worker = *workers.emplace_back(std::make_unique<FakeWorker>(fingerprint));
  options.membership.workers.push_back(worker.address());
  return worker;
}

absl::Status Rig::Create() {
  coordinator.reset();
  registry = std::make_unique<prometheus::Registry>();
  ASSIGN_OR_RETURN(coordinator, Coordinator::Create(options, *registry));
  return absl::OkStatus();
}

void Rig::Start(int more_workers) {
  for (int i = 0; i < more_workers; ++i) AddWorker();
  LONGLEAF_CHECK(Create().ok());
  LONGLEAF_CHECK(
      Eventually([&] { return CountGroups(v1::Group::STATE_READY) == std::ssize(workers); }));
  LONGLEAF_CHECK(coordinator->AwaitReady(absl::Seconds(10)).ok());
}

absl::StatusOr<v1::GenerateResponse> Rig::Generate(v1::GenerateRequest request, Caller caller) {
  return Await<absl::StatusOr<v1::GenerateResponse>>(
      [&](auto done) { coordinator->Generate(std::move(caller), std::move(request), done); });
}

int Rig::CountGroups(v1::Group::State state) const {
  const v1::Cluster cluster = coordinator->cluster();
  return static_cast<int>(std::ranges::count(cluster.groups(), state, &v1::Group::state));
}

double Rig::Metric(const std::string& name, const std::string& label) const {
  double sum = 0;
  for (const prometheus::MetricFamily& family : registry->Collect()) {
    if (family.name != name) continue;
    for (const prometheus::ClientMetric& series : family.metric) {
      if (!label.empty() && series.label.at(0).value != label) continue;
      sum += series.counter.value + series.gauge.value +
             static_cast<double>(series.histogram.sample_count);
    }
  }
  return sum;
}

}  // namespace longleaf
