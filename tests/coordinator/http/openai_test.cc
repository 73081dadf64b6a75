#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <deque>
#include <random>

#include "absl/strings/str_split.h"
#include "coordinator/http/openai_request.h"
#include "coordinator/http/openai_writer.h"
#include "coordinator/http/relay.h"
#include "tests/coordinator/http/text_proto.h"

namespace longleaf {
namespace {

using ::testing::EndsWith;
using ::testing::HasSubstr;

absl::StatusOr<Completion> ParseText(std::string_view body) { return ParseCompletion(body, "id"); }
absl::StatusOr<Completion> ParseChat(std::string_view body) {
  return ParseChatCompletion(body, "id");
}

void ExpectRequest(const absl::StatusOr<Completion>& completion, const std::string& expected) {
  ASSERT_TRUE(completion.ok()) << completion.status();
  EXPECT_EQ(completion->requests.back().DebugString(),
            Proto<v1::GenerateRequest>(expected).DebugString());
}

TEST(Request, MapsACompletion) {
  ExpectRequest(
      ParseText(R"({"prompt": ["a", [1, 2]], "n": 2.0, "echo": true, "logprobs": 0,
      "seed": -1, "stop": "x", "logit_bias": {"5": -100}, "top_p": null, "context": "c",
      "user": "u", "best_of": 1, "response_format": {"type": "text"}, "suffix": null})"),
      R"(tokens { ids: [1, 2] } n: 2 echo: true logprobs: 0 prompt_logprobs: true stop: "x"
      max_tokens: 16 context { name: "c" }
      sampling { seed: 18446744073709551615 logit_bias { key: 5 value: -100 } })");
}

TEST(Request, MapsAChat) {
  ExpectRequest(ParseChat(R"({"max_tokens": 1, "max_completion_tokens": 2, "messages": [
      {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": null, "refusal": null, "reasoning_content": "r",
       "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}],
      "tools": [{"type": "function", "function": {"name": "f"}, "cache_control": {}}],
      "parallel_tool_calls": false, "reasoning_effort": "low", "include_reasoning": false,
      "tool_choice": {"type": "function", "function": {"name": "f"}},
      "chat_template_kwargs": {"z": 1, "a": 2}})"),
                R"(n: 1 max_tokens: 2 sampling {} hide_reasoning: true chat {
      parallel_tool_calls: false reasoning_effort: "low"
      messages { role: "system" content: "a\nb" }
      messages { role: "assistant" reasoning: "r" tool_calls { id: "1" name: "f" arguments_json: "{}" } }
      tools_json: '{"type":"function","function":{"name":"f"}}'
      tool_choice: TOOL_CHOICE_REQUIRED required_tool: "f" template_kwargs_json: '{"z":1,"a":2}' })");
}

TEST(Request, OffersOnlyTheAllowedTools) {
  ExpectRequest(ParseChat(R"({"messages": [],
      "tools": [{"function": {"name": "f"}}, {"function": {"name": "g"}}],
      "tool_choice": {"type": "allowed_tools", "allowed_tools": {
          "mode": "required", "tools": [{"type": "function", "function": {"name": "g"}}]}}})"),
                R"(n: 1 sampling {} chat {
      tools_json: '{"function":{"name":"g"}}' tool_choice: TOOL_CHOICE_REQUIRED })");
}

TEST(Request, NamesTheFieldAtFault) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("temperature": "hot")", "temperature"},
      {R"("temperature": 1e300)", "temperature"},
      {R"("temprature": 1)", "temprature"},
      {R"("max_tokens": 1.5)", "max_tokens"},
      {R"("max_tokens": 99999999999)", "max_tokens"},
      {R"("n": 0)", "n"},
      {R"("stop": ["a", 1])", "stop[1]"},
      {R"("stop_token_ids": [-1])", "stop_token_ids"},
      {R"("logit_bias": {"word": 1})", "logit_bias"},
      {R"("top_logprobs": 2)", "top_logprobs"},
      {R"("response_format": {"type": "xml"})", "response_format.type"},
      {R"("response_format": {"type": "json_object", "schema": {}})", "response_format.schema"},
      {R"("response_format": {"type": "json_object", "json_schema": {}})",
       "response_format.json_schema"},
      {R"("response_format": {"type": "text", "schema": {}})", "response_format.schema"},
      {R"("tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]})",
       "tool_choice.tools[0]"},
      {R"("guided_regex": "a+", "response_format": {"type": "json_object"})", "response_format"},
      {R"("structured_outputs": {"structural_tag": "{}"})", "structured_outputs.structural_tag"},
      {R"("attention": "sparse")", "attention"},
      {R"("best_of": 2)", "best_of"},
      {R"("prompt_logprobs": 1, "stream": true)", "prompt_logprobs"},
      {R"("context": {"name": "c", "kep": true})", "context.kep"},
      {R"("tool_choice": "any")", "tool_choice"},
      {R"("tools": [{"function": {"name": "f", "strict": 1}}])", "tools[0].function.strict"},
      {R"("messages": null)", "messages"},
      {R"("messages": [3])", "messages[0]"},
      {R"("messages": [{"role": "user"}])", "messages[0].content"},
      {R"("messages": [{"role": "user", "content": [{"type": "image_url"}]}])",
       "messages[0].content[0].type"}};
  for (const auto& [member, field] : cases) {
    const absl::Status error = ParseChat(Cat(R"({"messages": [], )", member, "}")).status();
    const HttpResponse response = ErrorResponse(ToHttpError(error, "id"));
    EXPECT_EQ(response.status, 400) << member;
    EXPECT_EQ(Json::parse(response.body)["error"]["param"], field) << response.body;
  }
}

TEST(Errors, CarryTheHttpNameAndTheRetryHint) {
  const auto renamed = [](std::string_view field) {
    return FieldOf(WithHttpField(
        InvalidField(field, "bad"),
        {.prompt = "messages", .logprobs = "top_logprobs", .constraint = "guided_json"}));
  };
  EXPECT_EQ(renamed("sampling.top_p"), "top_p");
  EXPECT_EQ(renamed("chat"), "messages");
  EXPECT_EQ(renamed("constraint.json_schema"), "guided_json");
  EXPECT_EQ(renamed("logprobs"), "top_logprobs");
  const HttpResponse busy = ErrorResponse(
      ToHttpError(WithRetryHint(absl::ResourceExhaustedError("full"), absl::Seconds(2.5)), "id"));
  EXPECT_EQ(busy.status, 429);
  EXPECT_THAT(busy.headers, ::testing::Contains(::testing::Pair("Retry-After", "3")));
}

TEST(CompletionWriter, PrintsLogprobsThatRoundTrip) {
  std::mt19937 random(1);
  v1::GenerateResponse answer;
  v1::Choice& choice = *answer.add_choices();
  for (int i = 0; i < 1000; ++i) {
    choice.add_logprobs()->set_logprob(
        -std::bit_cast<float>(static_cast<uint32_t>(random() % 0x7F800000)));
  }
  const Json whole = Json::parse(CompletionWriter({.logprobs = true}, 1, "x").Whole({&answer, 1}));
  const Json& printed = whole["choices"][0]["logprobs"]["token_logprobs"];
  for (int i = 0; i < 1000; ++i) EXPECT_EQ(printed[i].get<double>(), choice.logprobs(i).logprob());
}

class ScriptedStream : public AnswerStream {
 public:
  void Read(Done<std::optional<v1::GenerateResponse>> done) override {
    if (pieces.empty()) return end.ok() ? done(std::nullopt) : done(end);
    const std::string piece = pieces.front();
    pieces.pop_front();
    done(Proto<v1::GenerateResponse>(piece));
  }
  void Cancel() override { cancelled = true; }

  std::deque<std::string> pieces;
  absl::Status end;
  bool cancelled = false;
};

class RecordedExchange : public HttpExchange {
 public:
  void Respond(HttpResponse whole) override { response = std::move(whole); }
  void BeginStream(HttpResponse head) override { response = std::move(head); }
  void Write(std::string data, std::function<void()> on_sent) override {
    response.body += data;
    if (on_sent) pending.push_back(std::move(on_sent));
  }
  void EndStream() override { ended = true; }
  void OnAbandoned(std::function<void()> callback) override { abandon = std::move(callback); }
  void Offload(std::function<void()> work) override { pending.push_back(std::move(work)); }

  HttpResponse response;
  bool ended = false;
  std::deque<std::function<void()>> pending;
  std::function<void()> abandon;
};

class RelayTest : public ::testing::Test {
 protected:
  // The callbacks hold the relay, which holds the exchange.
  void TearDown() override { *exchange_ = {}; }

  // Gives every prompt the same pieces.
  void Start(absl::StatusOr<Completion> completion, const std::deque<std::string>& pieces,
             const absl::Status& end = absl::OkStatus()) {
    ASSERT_TRUE(completion.ok()) << completion.status();
    *exchange_ = {};
    Relay(*std::move(completion), ErrorShape::kOpenAi, "id", exchange_,
          [&](const v1::GenerateRequest& request) {
            asked_for_pieces_ = request.return_tool_call_pieces();
            stream_ = std::make_shared<ScriptedStream>();
            stream_->pieces = pieces;
            stream_->end = end;
            return stream_;
          });
  }

  std::string ReadAll() {
    for (auto& pending = exchange_->pending; !pending.empty(); pending.pop_front())
      pending.front()();
    return exchange_->response.body;
  }

  std::vector<Json> ReadEvents() {
    const std::string body = ReadAll();
    EXPECT_THAT(body, EndsWith("data: [DONE]\n\n"));
    std::vector<Json> events;
    for (const absl::string_view event : absl::StrSplit(body, "\n\n", absl::SkipEmpty())) {
      if (event != "data: [DONE]") events.push_back(Json::parse(StdView(event.substr(6))));
    }
    return events;
  }

  const std::shared_ptr<RecordedExchange> exchange_ = std::make_shared<RecordedExchange>();
  bool asked_for_pieces_ = false;
  std::shared_ptr<ScriptedStream> stream_;
};

// As a client does: texts and lists grow, and anything else is replaced.
void Join(const Json& piece, Json& whole) {
  if (piece.is_object()) {
    for (const auto& [key, value] : piece.items()) Join(value, whole[key]);
  } else if (whole.is_array()) {
    whole.insert(whole.end(), piece.begin(), piece.end());
  } else {
    whole = whole.is_string() ? Json(whole.get<std::string>() + piece.get<std::string>()) : piece;
  }
}

TEST_F(RelayTest, StreamsACallWholeWhenOnlyOneIsAllowed) {
  Start(ParseChat(R"({"messages": [], "stream": true})"), {});
  EXPECT_TRUE(asked_for_pieces_);
  Start(ParseChat(R"({"messages": [], "stream": true, "parallel_tool_calls": false})"),
        {R"(choices { tool_calls { id: "1" name: "f" arguments_json: "{}" } })"});
  EXPECT_FALSE(asked_for_pieces_);
  const Json calls = ReadEvents().back()["choices"][0]["delta"]["tool_calls"];
  ASSERT_EQ(calls.size(), 1);
  EXPECT_EQ(calls[0]["index"], 0);
  EXPECT_EQ(calls[0]["function"].dump(), R"({"name":"f","arguments":"{}"})");
}

TEST_F(RelayTest, EventsAddUpToTheWholeAnswer) {
  const std::deque<std::string> pieces = {
      R"(model: "m" seed: 1 prompt_token_ids: 7 prompt_logprobs { text: "é" raw: "é" })",
      R"(choices { index: 1 text: "éa" token_ids: 1 logprobs { text: "a" raw: "a" logprob: -1
           alternatives { text: "\357\277\275" raw: "\342" logprob: -0.5 } } })",
      R"(choices { text: "é" finish_reason: FINISH_REASON_LENGTH }
         choices { index: 1 text: "b" token_ids: 2 logprobs { text: "b" raw: "b" logprob: -inf }
           finish_reason: FINISH_REASON_STOP stop_string: "." })",
      "usage { prompt_tokens: 1 completion_tokens: 2 draft_tokens: 3 accepted_tokens: 1 }"};
  const std::string body = R"({"prompt": ["é", "é"], "n": 2, "echo": true, "logprobs": 1,
      "return_token_ids": true, "stream_options": {"include_usage": true}, "stream": )";
  Start(ParseText(body + "false}"), pieces);
  const Json whole = Json::parse(ReadAll());
  EXPECT_EQ(whole["choices"][3]["logprobs"], Json::parse(R"({"tokens": ["é", "a", "b"],
      "token_logprobs": [null, -1, -9999],
      "top_logprobs": [null, {"bytes:\\xe2": -0.5, "a": -1}, {"b": -9999}], "text_offset": [0, 1, 2]})"));
  EXPECT_EQ(whole["usage"]["total_tokens"], 6);
  EXPECT_EQ(whole["usage"]["completion_tokens_details"]["rejected_prediction_tokens"], 4);

  Start(ParseText(body + "true}"), pieces);
  const std::vector<Json> events = ReadEvents();
  Json joined;
  for (const Json& event : events) {
    for (const Json& choice : event["choices"]) Join(choice, joined[choice["index"].get<size_t>()]);
  }
  EXPECT_EQ(joined, whole["choices"]);
  EXPECT_EQ(events.back()["usage"], whole["usage"]);
}

TEST_F(RelayTest, StreamsReasoningAndNumberedCalls) {
  Start(ParseChat(R"({"messages": [], "stream": true})"),
        {R"(choices { reasoning: "hm" })",
         R"(choices { tool_call_pieces { id: "a" name: "f" arguments: "{" } })",
         R"(choices { tool_call_pieces { arguments: "}" } tool_calls { id: "a" name: "f" }
           tool_call_pieces { index: 1 id: "b" name: "g" } finish_reason: FINISH_REASON_TOOL_CALLS })"});
  const std::vector<Json> events = ReadEvents();
  ASSERT_EQ(events.size(), 4);
  EXPECT_EQ(events[0]["choices"][0]["delta"]["role"], "assistant");
  EXPECT_EQ(events[1]["choices"][0]["delta"]["reasoning"], "hm");
  EXPECT_EQ(events[3]["choices"][0]["delta"]["tool_calls"], Json::parse(R"([
      {"function": {"arguments": "}"}, "index": 0},
      {"id": "b", "type": "function", "function": {"name": "g", "arguments": ""}, "index": 1}])"));
  EXPECT_EQ(events[3]["choices"][0]["finish_reason"], "tool_calls");
}

TEST_F(RelayTest, ReadsNoFasterThanTheClientAndCancelsWhenItLeaves) {
  Start(ParseText(R"({"prompt": "a", "stream": true})"), {"choices {}", "choices {}"});
  EXPECT_EQ(stream_->pieces.size(), 1);
  EXPECT_FALSE(stream_->cancelled);
  exchange_->abandon();
  EXPECT_TRUE(stream_->cancelled);
}

TEST_F(RelayTest, AnErrorIsAStatusBeforeTheFirstEventAndAnEventAfterIt) {
  const std::string body = R"({"prompt": "a", "stream": true})";
  Start(ParseText(body), {}, absl::UnavailableError("lost"));
  EXPECT_EQ(exchange_->response.status, 503);
  Start(ParseText(body), {"choices {}"}, absl::UnavailableError("lost"));
  EXPECT_THAT(ReadAll(), HasSubstr(R"(data: {"error":{"message":"lost")"));
  EXPECT_TRUE(exchange_->ended);
}

TEST_F(RelayTest, RefusesAnAnswerTooLargeToPrint) {
  Start(ParseText(R"({"prompt": "a", "n": 128})"),
        {Cat("prompt_logprobs { raw: '", std::string(1 << 20, 'x'), "' }")});
  EXPECT_EQ(exchange_->response.status, 400);
  EXPECT_TRUE(stream_->cancelled);
}

}  // namespace
}  // namespace longleaf
