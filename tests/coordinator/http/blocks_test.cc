// The Responses and Messages APIs, where a real server cannot be made to show it. Their clients
// judge the rest, in tests/e2e.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "coordinator/call.h"
#include "coordinator/http/anthropic.h"
#include "coordinator/http/responses.h"
#include "tests/coordinator/http/text_proto.h"

namespace longleaf {
namespace {

using ::testing::HasSubstr;

std::vector<Json> ParseEvents(const std::string& text) {
  std::vector<Json> events;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (line.substr(0, 6) == "data: ") events.push_back(Json::parse(StdView(line.substr(6))));
  }
  return events;
}

// A slow reader gets several of the coordinator's pieces as one.
TEST(BlockWriter, KeepsEachCallInOneBlockHoweverThePiecesAreJoined) {
  const char* const pieces[] = {
      R"(reasoning: "r")",
      R"(text: "a")",
      R"(tool_call_pieces { id: "1" name: "f" })",
      R"(tool_call_pieces { arguments: "[" })",
      R"(tool_call_pieces { arguments: "1]" } tool_calls { id: "1" })",
      R"(text: "b")",
      R"(tool_call_pieces { index: 1 id: "2" name: "g" arguments: "[2" })",
      R"(tool_call_pieces { index: 1 arguments: "]" } tool_calls { id: "2" })",
      R"(text: "c" finish_reason: FINISH_REASON_TOOL_CALLS)"};
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const std::unique_ptr<AnswerWriter> writer = MakeMessageWriter("id", 100);
    std::string text;
    v1::GenerateResponse unread;
    for (const char* piece : pieces) {
      if (random() % 2 == 0) text += writer->Events(0, std::exchange(unread, {}));
      Fold(Proto<v1::GenerateResponse>(Cat("choices { ", piece, " }")), unread);
    }
    text += writer->Events(0, unread);
    text += writer->LastEvents();

    std::map<std::string, std::string> said;  // By a call's name, or by the type of block.
    std::string open;
    int closed = 0;
    for (const Json& event : ParseEvents(text)) {
      if (!event.contains("index")) continue;
      ASSERT_EQ(event["index"], closed) << text;
      ASSERT_EQ(open.empty(), event["type"] == "content_block_start") << text;
      if (open.empty()) {
        const Json& block = event["content_block"];
        open = block.value("name", block["type"].get<std::string>());
      } else if (event["type"] == "content_block_stop") {
        open.clear();
        ++closed;
      } else if (event["delta"]["type"] != "signature_delta") {
        said[open] += event["delta"].back().get<std::string>();
      }
    }
    const decltype(said) expected = {
        {"thinking", "r"}, {"text", "abc"}, {"f", "[1]"}, {"g", "[2]"}};
    EXPECT_EQ(said, expected) << text;
  }
}

TEST(BlockWriter, EndsAStreamWithItsApisError) {
  const HttpError lost{503, "lost"};
  EXPECT_EQ(MakeMessageWriter("id", 1)->ErrorEvents(lost),
            "event: error\ndata: "
            R"({"type":"error","error":{"type":"overloaded_error","message":"lost"}})"
            "\n\n");
  const std::vector<Json> events = ParseEvents(MakeResponseWriter({})->ErrorEvents(lost));
  ASSERT_EQ(events.size(), 2);
  EXPECT_EQ(events[0]["message"], "lost");
  EXPECT_EQ(events[1]["type"], "response.failed");
  EXPECT_EQ(events[1]["response"]["error"]["message"], "lost");
}

TEST(Responses, StoreNeitherACutCallNorAConversationOverTheLimit) {
  const auto store = std::make_shared<ResponseStore>();
  const auto answer = [&](const std::string& id, const std::string& input) {
    const Completion completion = *ParseResponse(Dump({{"input", input}}), {store, "key", id});
    const std::string first = completion.writer->Events(0, Proto<v1::GenerateResponse>(R"(choices {
        text: "a" tool_call_pieces { id: "1" name: "f" arguments: "{" }
        finish_reason: FINISH_REASON_LENGTH })"));
    return ParseEvents(first + completion.writer->LastEvents()).back()["response"];
  };
  EXPECT_EQ(answer("1", "q")["output"][1]["status"], "incomplete");
  const auto next = ParseResponse(R"({"previous_response_id": "resp_1"})", {store, "key", "2"});
  EXPECT_EQ(next.value().requests[0].chat().messages(1).ShortDebugString(),
            R"(role: "assistant" content: "a")");

  EXPECT_EQ(answer("3", std::string(ResponseStore::kMaxConversationBytes, 'q'))["store"], false);
  EXPECT_FALSE(store->Use("key", "resp_3").ok());
}

TEST(ResponseStore, MakesRoomAtTheCostOfTheTenantWithTheMost) {
  const StoredResponse response{.body = std::string(100000, 'x')};
  ResponseStore store(350000);
  store.Put("small", "a", response);
  store.Put("large", "b", response);
  store.Put("large", "c", response);
  ASSERT_TRUE(store.Use("large", "b").ok());
  store.Put("large", "d", response);
  EXPECT_TRUE(store.Use("small", "a").ok());
  EXPECT_TRUE(store.Use("large", "b").ok());
  EXPECT_TRUE(absl::IsNotFound(store.Use("large", "c").status()));
  EXPECT_TRUE(absl::IsNotFound(store.Use("small", "d").status()));
}

TEST(ResponseStore, ForgetsWhatHasExpired) {
  ResponseStore store(1 << 20, absl::Milliseconds(1));
  store.Put("key", "a", {});
  absl::SleepFor(absl::Milliseconds(2));
  EXPECT_THAT(store.Use("key", "a").status().ToString(), HasSubstr("has expired"));
}

}  // namespace
}  // namespace longleaf
