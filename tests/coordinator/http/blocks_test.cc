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

class ResponsesTest : public ::testing::Test {
 protected:
  absl::StatusOr<Completion> Parse(std::string_view body, const std::string& id = "last") {
    return ParseResponse(body, {store_, "key", id});
  }

  // Streams a choice's pieces, and returns the last event's response.
  static Json Stream(const Completion& completion, const std::vector<std::string>& pieces) {
    for (const std::string& piece : pieces) {
      completion.writer->Events(0, Proto<v1::GenerateResponse>(Cat("choices { ", piece, " }")));
    }
    return ParseEvents(completion.writer->LastEvents()).back()["response"];
  }

  std::string Conversation(const std::string& id) {
    const Completion next = Parse(Dump({{"previous_response_id", id}})).value();
    std::string text;
    for (const v1::Message& message : next.requests[0].chat().messages()) {
      text += Cat(message.role(), ":", message.content(), ";");
    }
    return text;
  }

  const std::shared_ptr<ResponseStore> store_ = std::make_shared<ResponseStore>();
};

TEST_F(ResponsesTest, CompleteWithAMalformedCallAsTextAlone) {
  const Json response =
      Stream(Parse(R"({"input": "q"})", "1").value(),
             {R"(text: "a")", R"(tool_call_pieces { id: "1" name: "f" arguments: "{" })",
              R"(text: "f{" finish_reason: FINISH_REASON_STOP)"});
  ASSERT_EQ(response["output"].size(), 2);
  for (const Json& item : response["output"]) EXPECT_EQ(item["type"], "message");
  EXPECT_EQ(Conversation("resp_1"), "user:q;assistant:af{;");
}

TEST_F(ResponsesTest, ShareTheConversationThatTheyContinue) {
  Stream(Parse(R"({"input": "q"})", "1").value(), {R"(text: "a")"});
  const std::weak_ptr<const StoredResponse> first = store_->Use("key", "resp_1").value();
  const auto second = Parse(R"({"previous_response_id": "resp_1", "input": [
      {"role": "assistant", "content": "b"}, {"role": "user", "content": "r"}]})",
                            "2");
  ASSERT_TRUE(store_->Remove("key", "resp_1").ok());
  EXPECT_FALSE(first.expired());
  Stream(second.value(), {R"(text: "c")"});
  EXPECT_EQ(Conversation("resp_2"), "user:q;assistant:a\nb;user:r;assistant:c;");

  const auto twice =
      Parse(R"({"previous_response_id": "resp_2", "context": {"name": "c", "keep": true}})");
  EXPECT_EQ(FieldOf(twice.status()), "previous_response_id");
}

TEST_F(ResponsesTest, GenerateNothingToWarmTheCache) {
  const auto warming = Parse(R"({"input": "q", "max_output_tokens": 5,
      "prompt_cache_options": {"prewarm": true}})",
                             "1");
  EXPECT_THAT(warming.value().requests[0].ShortDebugString(), HasSubstr("max_tokens: 0"));
  Stream(*warming, {"finish_reason: FINISH_REASON_LENGTH"});
  EXPECT_EQ(Conversation("resp_1"), "user:q;");
}

TEST_F(ResponsesTest, OfferOnlyTheAllowedTools) {
  const auto completion = Parse(R"({"input": "q",
      "tools": [{"type": "function", "name": "f"}, {"type": "function", "name": "g"}],
      "tool_choice": {"type": "allowed_tools", "mode": "auto",
                      "tools": [{"type": "function", "name": "f"}]}})");
  const v1::Chat& chat = completion.value().requests[0].chat();
  EXPECT_THAT(chat.tools_json(), ::testing::ElementsAre(HasSubstr(R"("name":"f")")));
  EXPECT_NE(chat.tool_choice(), v1::TOOL_CHOICE_REQUIRED);
}

TEST(Messages, PrintArgumentsAsTheModelWroteThem) {
  const auto answer = Proto<v1::GenerateResponse>(R"(choices { text: "a" tool_calls {
      id: "1" name: "f" arguments_json: '{"x":123456789012345678901234567890}' } })");
  const std::string body = MakeMessageWriter("id", 1)->Whole({&answer, 1});
  EXPECT_THAT(body, HasSubstr(R"("input":{"x":123456789012345678901234567890})"));
  EXPECT_EQ(Json::parse(body)["content"][0]["text"], "a");
}

TEST(Messages, ReadADocumentInAToolsResult) {
  const auto completion = ParseMessages(R"({"messages": [{"role": "user", "content": [
      {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"},
       {"type": "document", "source": {"type": "text", "data": "b"}}]}]}]})",
                                        "id");
  EXPECT_EQ(completion.value().requests[0].chat().messages(0).content(), "a\nb");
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
