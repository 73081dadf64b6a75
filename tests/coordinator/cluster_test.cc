// Membership, routing, failover, overload and drain.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <random>
#include <thread>

#include "absl/time/clock.h"
#include "tests/coordinator/rig.h"

namespace longleaf {
namespace {

using testing::HasSubstr;

class ClusterTest : public testing::Test, public Rig {
 protected:
  static v1::GenerateRequest Request(int seed = 1) {
    return Proto{Cat("text: 'x' max_tokens: 20 sampling { seed: ", seed, " }")};
  }
  static v1::GenerateRequest Document(char letter) {
    return Proto{Cat("max_tokens: 1 text: '", std::string(1200, letter), "'")};
  }

  void PlayAll(const Script& script) {
    for (const auto& worker : workers) worker->Play(script);
  }
  // The worker that has a stream open.
  size_t Busy() const {
    size_t index = 0;
    while (workers.at(index)->tally().open_streams == 0) ++index;
    return index;
  }
  std::vector<size_t> RequestCounts() const {
    std::vector<size_t> counts;
    for (const auto& worker : workers) counts.push_back(worker->tally().requests.size());
    return counts;
  }
  bool Shows(v1::Group::State state, int count) {
    return Eventually([&] { return CountGroups(state) == count; });
  }
  void Kill(size_t index) { workers[index].reset(); }
  void Revive(size_t index) {
    workers[index] = std::make_unique<FakeWorker>(fingerprint, options.membership.workers[index]);
  }

  // A stream that has given five tokens and waits for more.
  Pieces Halfway(v1::GenerateResponse& so_far) {
    PlayAll({.hold_at = 5});
    Pieces stream = coordinator->GenerateStream({}, Request());
    EXPECT_TRUE(ReadUntil(stream, so_far, 5).ok());
    return stream;
  }
};

TEST_F(ClusterTest, WorkersMayStartLater) {
  AddWorker();
  Kill(0);
  ASSERT_TRUE(Create().ok());
  const absl::Status refusal = Generate(Request()).status();
  EXPECT_TRUE(absl::IsUnavailable(refusal));
  EXPECT_TRUE(RetryHintOf(refusal));
  Revive(0);
  ASSERT_TRUE(coordinator->AwaitReady(absl::Seconds(10)).ok());
  EXPECT_TRUE(Generate(Request()).ok());
}

TEST_F(ClusterTest, ReachesAWorkerInThisProcess) {
  options.membership.local = {AddWorker().InProcessChannel()};
  options.membership.workers.clear();
  Start(0);
  for (int i = 0; i < 50; ++i) EXPECT_EQ(Generate(Request())->choices(0).text().size(), 20);
  EXPECT_EQ(RequestCounts()[0], 50);
}

TEST_F(ClusterTest, RefusesMalformedAddresses) {
  for (const char* entry : {"host", ":1", "host:0", "http://host:1", "dns:///name"}) {
    options.membership.workers = {entry};
    EXPECT_THAT(Create().ToString(), HasSubstr(entry));
  }
}

TEST_F(ClusterTest, FollowsDns) {
  const int port = AddWorker().port();
  const FakeWorker second(fingerprint, Cat("127.0.0.2:", port));
  static std::atomic<int> phase;
  phase = 0;
  options.membership.workers = {Cat("dns:///leaders:", port)};
  options.membership.resolve_interval = absl::Milliseconds(10);
  options.membership.resolve = [](const std::string&) -> absl::StatusOr<std::vector<std::string>> {
    if (phase == 2) return absl::UnavailableError("no answer");
    if (phase == 1) return std::vector<std::string>{"127.0.0.1", "127.0.0.2"};
    return std::vector<std::string>{"127.0.0.1"};
  };
  Start(0);
  phase = 1;
  EXPECT_TRUE(Shows(v1::Group::STATE_READY, 2));
  phase = 2;
  absl::SleepFor(absl::Milliseconds(100));
  EXPECT_EQ(CountGroups(v1::Group::STATE_READY), 2);
  phase = 3;
  EXPECT_TRUE(Eventually([&] { return coordinator->cluster().groups_size() == 1; }));

  options.membership.resolve = nullptr;
  options.membership.workers = {Cat("dns:///127.0.0.1:", port)};
  Start(0);
  EXPECT_TRUE(Generate(Request()).ok());
}

TEST_F(ClusterTest, RefusesAGroupThatDiffersAndSaysHow) {
  Start(2);
  const std::pair<std::function<void(internal::GroupState&)>, std::string> cases[] = {
      {[](auto& state) { (*state.mutable_settings())["attention"] = "retrieval"; },
       "attention is retrieval instead of dense"},
      {[](auto& state) { state.set_config_fingerprint("f00"); }, "another model"},
      {[](auto& state) { state.set_protocol_version(99); }, "protocol version 99"},
  };
  for (const auto& [edit, detail] : cases) {
    workers[1]->EditState(edit);
    const std::string& wanted = detail;
    EXPECT_TRUE(Eventually(
        [&] { return coordinator->cluster().DebugString().find(wanted) != std::string::npos; }));
    EXPECT_EQ(CountGroups(v1::Group::STATE_REFUSED), 1);
    for (int seed = 0; seed < 4; ++seed) ASSERT_TRUE(Generate(Document('a' + seed)).ok());
  }
  EXPECT_EQ(RequestCounts()[1], 0);
}

TEST_F(ClusterTest, ASilentGroupTurnsUnready) {
  options.membership.silence = absl::Milliseconds(400);
  Start();
  workers[0]->SetSilent(true);
  EXPECT_TRUE(Eventually([&] { return !coordinator->Ready().ok(); }));
  workers[0]->SetSilent(false);
  EXPECT_TRUE(Shows(v1::Group::STATE_READY, 1));
}

TEST_F(ClusterTest, APrefixGoesToItsGroupUnlessThatIsOverloaded) {
  Start(4);
  for (const char letter : {'a', 'b', 'c'}) ASSERT_TRUE(Generate(Document(letter)).ok());
  for (const char letter : {'a', 'b', 'c'}) {
    EXPECT_EQ(Generate(Document(letter))->usage().cached_tokens(), 1200);
  }
  for (const auto& worker : workers) {
    if (worker->tally().requests.empty()) continue;
    worker->EditState([](internal::GroupState& state) { state.set_pending_tokens(100'000); });
  }
  EXPECT_TRUE(Eventually([&] { return Generate(Document('a'))->usage().cached_tokens() == 0; }));
}

TEST_F(ClusterTest, AnotherCoordinatorFindsTheSameGroup) {
  Start(4);
  ASSERT_TRUE(Generate(Document('a')).ok());
  Start(0);
  EXPECT_EQ(Generate(Document('a'))->usage().cached_tokens(), 1200);
}

TEST_F(ClusterTest, SpreadsRequestsButKeepsChoicesTogether) {
  Start(4);
  v1::GenerateRequest forked = Request();
  forked.set_n(8);
  ASSERT_TRUE(Generate(forked).ok());
  EXPECT_THAT(RequestCounts(), testing::UnorderedElementsAre(8, 0, 0, 0));

  PlayAll({.hold_at = 0});
  for (int i = 0; i < 40; ++i)
    ASSERT_TRUE(ReadPiece(coordinator->GenerateStream({}, Request())).ok());
  for (const auto& worker : workers) EXPECT_NEAR(worker->tally().open_streams, 10, 2);
}

TEST_F(ClusterTest, AStreamMovesUnchangedAndPrefersTheSameKernels) {
  Start(3);
  const std::string expected = Generate(Request())->choices(0).text();
  v1::GenerateResponse response;
  const Pieces stream = Halfway(response);
  const size_t busy = Busy();
  const size_t same = (busy + 1) % 3;
  const size_t other = (busy + 2) % 3;
  workers[same]->EditState([](internal::GroupState& state) { state.set_running(50); });
  workers[other]->EditState([](internal::GroupState& state) {
    state.set_kernel_path("avx512");
    state.set_incarnation(1);
  });
  ASSERT_TRUE(Eventually([&] {
    const std::string text = coordinator->cluster().DebugString();
    return text.find("avx512") != text.npos && text.find("running: 50") != text.npos;
  }));
  workers[same]->Play({});
  workers[other]->Play({});
  Kill(busy);

  ASSERT_TRUE(ReadUntil(stream, response).ok());
  EXPECT_EQ(response.choices(0).text(), expected);
  EXPECT_EQ(response.usage().completion_tokens(), 20);
  EXPECT_EQ(response.usage().migrations(), 1);
  ASSERT_FALSE(workers[same]->tally().requests.empty());
  EXPECT_EQ(workers[same]->tally().requests.back().resumed(), 5);
  EXPECT_EQ(Metric("longleaf_request_migrations_total"), 1);
}

TEST_F(ClusterTest, AStreamWaitsForItsGroupToReturn) {
  Start();
  const std::string expected = Generate(Request())->choices(0).text();
  v1::GenerateResponse response;
  const Pieces stream = Halfway(response);
  Kill(0);
  ASSERT_TRUE(Shows(v1::Group::STATE_UNREACHABLE, 1));
  Revive(0);
  ASSERT_TRUE(ReadUntil(stream, response).ok());
  EXPECT_EQ(response.choices(0).text(), expected);
}

TEST_F(ClusterTest, TheWaitIsBoundedAndOtherSettingsAreThenTaken) {
  options.failover_wait = absl::Milliseconds(300);
  Start();
  v1::GenerateResponse response;
  const Pieces stream = Halfway(response);
  workers[0]->EditState([](auto& state) { (*state.mutable_settings())["window"] = "8"; });
  ASSERT_TRUE(Eventually([&] { return coordinator->model().settings().contains("window"); }));
  workers[0]->Play({.fail_at = 5});
  EXPECT_TRUE(absl::IsUnavailable(ReadUntil(stream, response)));
  EXPECT_EQ(RequestCounts()[0], 1);
}

TEST_F(ClusterTest, PromptScoresAreNotRepeatedAfterAMove) {
  Start();
  v1::GenerateRequest request = Document('a');
  request.set_prompt_logprobs(true);
  workers[0]->Play({.failure = absl::UnavailableError("draining"), .fail_in_prompt_at = 512});
  const Pieces stream = coordinator->GenerateStream({}, request);
  v1::GenerateResponse response = **ReadPiece(stream);
  ASSERT_TRUE(Eventually([&] { return RequestCounts()[0] > 1; }));
  workers[0]->Play({});
  ASSERT_TRUE(ReadUntil(stream, response).ok());
  ASSERT_EQ(response.prompt_logprobs_size(), 1201);
  for (int i = 1; i <= 1200; ++i) ASSERT_EQ(response.prompt_logprobs(i).logprob(), -i);
}

TEST_F(ClusterTest, FailsARequestThatKeepsBringingGroupsDown) {
  Start(2);
  PlayAll({.fail_at = 5});
  EXPECT_TRUE(absl::IsInternal(Generate(Request()).status()));
  PlayAll({});
  EXPECT_TRUE(Generate(Request()).ok());
}

TEST_F(ClusterTest, DrainsDoNotCountAgainstARequest) {
  Start();
  workers[0]->Play({.fail_at = 5, .failure = absl::UnavailableError("draining")});
  const Pieces stream = coordinator->GenerateStream({}, Request());
  ASSERT_TRUE(Eventually([&] { return RequestCounts()[0] > 6; }));
  workers[0]->Play({});
  v1::GenerateResponse response;
  EXPECT_TRUE(ReadUntil(stream, response).ok());
}

TEST_F(ClusterTest, AnswersSurviveRandomKills) {
  options.max_group_losses = 100;
  Start(3);
  constexpr int kStreams = 30;
  std::vector<std::string> expected;
  std::vector<Pieces> streams;
  for (int i = 0; i < kStreams; ++i) expected.push_back(Generate(Request(i))->choices(0).text());
  PlayAll({.hold_at = 1});
  for (int i = 0; i < kStreams; ++i) streams.push_back(coordinator->GenerateStream({}, Request(i)));
  std::vector<v1::GenerateResponse> responses(kStreams);
  std::mt19937 random(1);
  for (int length = 1; length < 20; length += 3) {
    PlayAll({.hold_at = length});
    for (int i = 0; i < kStreams; ++i)
      ASSERT_TRUE(ReadUntil(streams[i], responses[i], length).ok());
    const size_t victim = random() % workers.size();
    Kill(victim);
    Revive(victim);
  }
  PlayAll({});
  for (int i = 0; i < kStreams; ++i) {
    ASSERT_TRUE(ReadUntil(streams[i], responses[i]).ok());
    EXPECT_EQ(responses[i].choices(0).text(), expected[i]);
  }
  EXPECT_GT(Metric("longleaf_request_migrations_total"), 0);
}

TEST_F(ClusterTest, OverloadTriesAnotherGroupAndThenRefusesWithAHint) {
  Start(2);
  const Script full{.refusal = absl::ResourceExhaustedError("the queue is full")};
  for (size_t open = 0; open < 2; ++open) {
    PlayAll(full);
    workers[open]->Play({});
    EXPECT_TRUE(Generate(Request()).ok());
  }
  PlayAll(full);
  const absl::Status refusal = ReadPiece(coordinator->GenerateStream({}, Request())).status();
  EXPECT_TRUE(absl::IsResourceExhausted(refusal));
  EXPECT_TRUE(RetryHintOf(refusal));
}

TEST_F(ClusterTest, BoundsTheCallsInProgress) {
  options.max_requests = 1;
  Start();
  v1::GenerateResponse response;
  const Pieces stream = Halfway(response);
  EXPECT_TRUE(absl::IsResourceExhausted(Generate(Request()).status()));
  stream->Cancel();
  PlayAll({});
  EXPECT_TRUE(Eventually([&] { return Generate(Request()).ok(); }));
}

TEST_F(ClusterTest, DrainLetsStreamsFinishAndRefusesNewOnes) {
  Start();
  v1::GenerateResponse response;
  const Pieces stream = Halfway(response);
  const std::jthread drain([&] { coordinator->Drain(absl::Minutes(1)); });
  EXPECT_TRUE(Eventually([&] { return coordinator->cluster().draining(); }));
  EXPECT_TRUE(absl::IsUnavailable(Generate(Request()).status()));
  PlayAll({});
  EXPECT_TRUE(ReadUntil(stream, response).ok());
}

TEST_F(ClusterTest, DrainEndsWhatOutlastsTheGrace) {
  Start();
  v1::GenerateResponse response;
  const Pieces stream = Halfway(response);
  coordinator->Drain(absl::Milliseconds(10));
  EXPECT_TRUE(absl::IsUnavailable(ReadUntil(stream, response)));
}

}  // namespace
}  // namespace longleaf
