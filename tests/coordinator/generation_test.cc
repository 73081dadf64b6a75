// One request against one healthy group.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <fstream>

#include "absl/time/clock.h"
#include "base/log.h"
#include "tests/coordinator/rig.h"

namespace longleaf {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::UnorderedElementsAre;

constexpr char kTool[] = R"(tools_json: '{"type": "function", "function": {"name": "add"}}')";

std::vector<int32_t> Join(std::initializer_list<std::vector<int32_t>> parts) {
  std::vector<int32_t> all;
  for (const auto& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

class GenerationTest : public testing::Test, public Rig {
 protected:
  GenerationTest() { Start(); }

  v1::GenerateResponse Ask(const std::string& request) { return Generate(Proto{request}).value(); }
  internal::SequenceRequest LastSent() const { return workers[0]->tally().requests.back(); }
  std::string LastPrompt() const {
    v1::DetokenizeRequest request;
    *request.mutable_ids() = LastSent().tokens();
    return Await<absl::StatusOr<v1::DetokenizeResponse>>(
               [&](auto done) { coordinator->Detokenize({}, request, done); })
        ->text();
  }
};

TEST_F(GenerationTest, TakesDefaultsAndEveryEndTokenFromTheCheckpoint) {
  workers[0]->Play({.reply = Join({Bytes("hi"), {kEndOfText}})});
  const v1::GenerateResponse response = Ask("text: 'x' sampling { top_k: 3 }");
  EXPECT_EQ(response.choices(0).text(), "hi");
  EXPECT_EQ(response.choices(0).stop_token_id(), kEndOfText);
  EXPECT_EQ(response.usage().completion_tokens(), 3);
  EXPECT_EQ(response.model(), "tiny");
  EXPECT_THAT(LastSent().stop_tokens(), UnorderedElementsAre(kTurnEnd, kEndOfText));
  EXPECT_EQ(LastSent().sampling().temperature(), 0.5);
  EXPECT_EQ(LastSent().sampling().top_k(), 3);
  EXPECT_EQ(LastSent().sampling().seed(), response.seed());

  EXPECT_EQ(Ask("text: 'x' ignore_eos: true max_tokens: 5").usage().completion_tokens(), 5);
}

TEST_F(GenerationTest, HasOneBos) {
  Ask("text: 'x' max_tokens: 0");
  EXPECT_EQ(LastPrompt(), "<s>x");
  Ask("chat { messages { role: 'user' content: '{{ 1 }}' } } max_tokens: 0");
  EXPECT_EQ(LastPrompt(), "<s><|start|>user:{{ 1 }}<|end|>;<|start|>assistant:");
}

TEST_F(GenerationTest, EndsAtAStopInsideOneUpdate) {
  workers[0]->Play({.reply = Bytes("a.bcdefg"), .tokens_per_update = 8});
  const auto response = Ask("text: 'x' stop: '.' max_tokens: 8 return_token_ids: true logprobs: 0");
  const v1::Choice& choice = response.choices(0);
  EXPECT_EQ(choice.text(), "a");
  EXPECT_EQ(choice.finish_reason(), v1::FINISH_REASON_STOP);
  EXPECT_EQ(choice.stop_string(), ".");
  EXPECT_THAT(choice.token_ids(), ElementsAre('a', '.'));
  EXPECT_EQ(choice.logprobs_size(), 2);
  EXPECT_EQ(response.usage().completion_tokens(), 2);
  EXPECT_EQ(Ask("text: 'x' stop: ['.', 'ef'] min_tokens: 3").choices(0).text(), "a.bcd");
  EXPECT_TRUE(Eventually([&] { return workers[0]->tally().open_streams == 0; }));
}

TEST_F(GenerationTest, StreamAndWholeAgreeWhateverTheSteps) {
  const v1::GenerateRequest request = Proto{
      "text: 'é' n: 3 max_tokens: 40 stop: ['ab', 'qz', 'x'] logprobs: 2 echo: true "
      "prompt_logprobs: true return_token_ids: true sampling { seed: 7 }"};
  v1::GenerateResponse whole = Generate(request, {.request_id = "r"}).value();
  ASSERT_EQ(whole.choices_size(), 3);
  EXPECT_NE(whole.choices(0).text(), whole.choices(1).text());
  whole.mutable_usage()->clear_accepted_tokens();
  for (const int step : {1, 2, 7, 64}) {
    workers[0]->Play({.tokens_per_update = step});
    v1::GenerateResponse streamed;
    ASSERT_TRUE(
        ReadUntil(coordinator->GenerateStream({.request_id = "r"}, request), streamed).ok());
    streamed.mutable_usage()->clear_accepted_tokens();
    EXPECT_EQ(streamed.DebugString(), whole.DebugString());
  }
}

TEST_F(GenerationTest, ACutCharacterAndIdsWithoutTextGiveValidText) {
  workers[0]->Play({.reply = Join({{319}, Bytes("a€")})});
  const v1::Choice choice = Ask("text: 'x' max_tokens: 4 logprobs: 0").choices(0);
  EXPECT_EQ(choice.text(), "a\uFFFD");
  EXPECT_EQ(choice.finish_reason(), v1::FINISH_REASON_LENGTH);
  EXPECT_EQ(choice.logprobs(2).raw(), "\xE2");
  EXPECT_EQ(choice.logprobs(2).text(), "\uFFFD");
}

TEST_F(GenerationTest, ScoresAndEchoesThePrompt) {
  const auto response =
      Ask("text: 'ab' max_tokens: 0 echo: true prompt_logprobs: true logprobs: 1");
  EXPECT_EQ(response.choices(0).text(), "ab");
  ASSERT_EQ(response.prompt_logprobs_size(), 3);
  EXPECT_FALSE(response.prompt_logprobs(0).has_logprob());
  EXPECT_EQ(response.prompt_logprobs(2).text(), "b");
  EXPECT_EQ(response.prompt_logprobs(2).logprob(), -2);
  EXPECT_EQ(response.prompt_logprobs(2).alternatives(0).text(), "a");
}

TEST_F(GenerationTest, ThePromptHasItsOwnNumberOfAlternatives) {
  for (const int count : {0, 1}) {
    const auto response =
        Ask(Cat("text: 'ab' max_tokens: 1 prompt_logprobs: true logprobs: ", 1 - count,
                " prompt_alternatives: ", count));
    EXPECT_EQ(response.prompt_logprobs(2).alternatives_size(), count);
    EXPECT_EQ(response.choices(0).logprobs(0).alternatives_size(), 1 - count);
  }
}

TEST_F(GenerationTest, KeepsThePromptsEnd) {
  const std::string request = "text: 'abc' max_tokens: 0 echo: true truncate_prompt_tokens: ";
  EXPECT_EQ(Ask(request + "2").choices(0).text(), "bc");
  EXPECT_EQ(LastPrompt(), "bc");
  EXPECT_EQ(Ask(request + "4").choices(0).text(), "abc");
}

TEST_F(GenerationTest, TopPOfZeroIsGreedy) {
  Ask("text: 'x' max_tokens: 1 sampling { top_p: 0 temperature: 1 }");
  EXPECT_EQ(LastSent().sampling().temperature(), 0);
  EXPECT_FALSE(LastSent().sampling().has_top_p());
}

TEST_F(GenerationTest, LeavesTheStopStringIfAsked) {
  workers[0]->Play({.reply = Join({Bytes("a.b"), {kTurnStart}})});
  EXPECT_EQ(Ask("text: 'x' include_stop_string: true stop: '.'").choices(0).text(), "a.");
  EXPECT_EQ(Ask("text: 'x' include_stop_string: true stop: '<|start|>'").choices(0).text(),
            "a.b<|start|>");
}

TEST_F(GenerationTest, CountsReasoningThatItHides) {
  workers[0]->Play({.reply = Join({Bytes("hm</think>ok"), {kTurnEnd}})});
  const auto response = Ask(R"(hide_reasoning: true n: 2 chat {
      messages { role: 'user' } template_kwargs_json: '{"think": true}' })");
  EXPECT_EQ(response.choices(0).reasoning(), "");
  EXPECT_EQ(response.choices(0).text(), "ok");
  EXPECT_EQ(response.usage().reasoning_tokens(), 2 * 10);
}

TEST_F(GenerationTest, GivesTheTemplateTheReasoningEffort) {
  std::ofstream(folder / "chat_template.jinja") << "{{ reasoning_effort }} {{ enable_thinking }}";
  Start(0);
  const auto prompt = [&](const char* fields) {
    Ask(Cat("max_tokens: 0 chat { messages { role: 'user' } ", fields, "}"));
    return LastPrompt();
  };
  EXPECT_EQ(prompt("reasoning_effort: 'low'"), "low True");
  EXPECT_EQ(prompt("reasoning_effort: 'none'"), "none False");
  EXPECT_EQ(prompt(R"(reasoning_effort: 'low' template_kwargs_json: '{"enable_thinking": 0}')"),
            "low 0");
}

TEST_F(GenerationTest, FindsAChatsOpeningAndQuestionForSkimming) {
  workers[0]->EditState([](internal::GroupState& state) {
    internal::OfferedMode& mode = *state.add_modes();
    mode.set_attention(v1::ATTENTION_SKIM);
    mode.set_max_sequence(state.max_sequence());
    state.set_incarnation(1);
  });
  ASSERT_TRUE(Eventually([&] { return coordinator->model().attention_modes_size() == 1; }));
  const std::string turns = Cat("messages { role: 'user' content: '", std::string(100, 'x'),
                                "' } messages { role: 'user' content: 'Why?' } }");
  Ask("max_tokens: 0 attention: ATTENTION_SKIM chat { messages { role: 'system' content: 'Be.' }" +
      turns);
  // "<s><|start|>system:Be.<|end|>;" and the next role; "Why?<|end|>;<|start|>assistant:" and 8.
  EXPECT_EQ(LastSent().read().opening(), 14 + 6);
  EXPECT_EQ(LastSent().read().question(), 17 + 8);
  Ask("max_tokens: 0 attention: ATTENTION_SKIM chat {" + turns);
  EXPECT_EQ(LastSent().read().opening(), 0);
}

TEST_F(GenerationTest, ParsesReasoningAndCalls) {
  workers[0]->Play({.reply = Join({Bytes("hm</think>"),
                                   {kCallStart},
                                   Bytes(R"({"name": "add", "arguments": {"a": 1}})"),
                                   {kCallEnd, kTurnEnd}})});
  const std::string chat = Cat("messages { role: 'user' } ", kTool);
  const v1::Choice choice =
      Ask(Cat("chat {", chat, R"( template_kwargs_json: '{"think": true}' })")).choices(0);
  EXPECT_EQ(choice.reasoning(), "hm");
  EXPECT_EQ(choice.text(), "");
  EXPECT_EQ(choice.finish_reason(), v1::FINISH_REASON_TOOL_CALLS);
  ASSERT_EQ(choice.tool_calls_size(), 1);
  EXPECT_EQ(choice.tool_calls(0).name(), "add");
  EXPECT_EQ(choice.tool_calls(0).arguments_json(), R"({"a":1})");

  EXPECT_EQ(
      Ask(Cat("chat {", chat, " tool_choice: TOOL_CHOICE_NONE }")).choices(0).tool_calls_size(), 0);
  EXPECT_THAT(LastPrompt(), Not(HasSubstr("add")));
}

TEST_F(GenerationTest, StreamsCallsAndKeepsOneIfAsked) {
  const auto call =
      Join({{kCallStart}, Bytes(R"({"name": "add", "arguments": {"a": 1}})"), {kCallEnd}});
  workers[0]->Play({.reply = Join({call, call, {kTurnEnd}})});
  for (const int count : {1, 2}) {
    const v1::Choice choice =
        Ask(Cat("return_tool_call_pieces: true chat { messages { role: 'user' } ", kTool,
                " parallel_tool_calls: ", count > 1 ? "true" : "false", "}"))
            .choices(0);
    ASSERT_EQ(choice.tool_calls_size(), count);
    std::vector<v1::ToolCall> joined(count);
    for (const v1::ToolCallPiece& piece : choice.tool_call_pieces()) {
      v1::ToolCall& whole = joined.at(piece.index());
      whole.mutable_id()->append(piece.id());
      whole.mutable_name()->append(piece.name());
      whole.mutable_arguments_json()->append(piece.arguments());
    }
    EXPECT_EQ(choice.tool_call_pieces_size(), count * std::ssize(std::string(R"({"a":1})")));
    EXPECT_EQ(joined.back().DebugString(), choice.tool_calls(count - 1).DebugString());
  }
}

TEST_F(GenerationTest, SendsAGrammarOnlyIfSomethingIsToBeHeld) {
  const auto grammar = [&](const std::string& fields) {
    Ask(Cat("max_tokens: 1 chat { messages { role: 'user' } ", fields, "}"));
    return LastSent().grammar();
  };
  EXPECT_EQ(grammar(kTool), "");
  EXPECT_THAT(grammar(Cat(kTool, " required_tool: 'add'")), HasSubstr("add"));
  const std::string strict = R"(tools_json: '{"function": {"name": "add", "strict": true}}')";
  EXPECT_THAT(grammar(strict), HasSubstr("add"));
  EXPECT_EQ(grammar(strict + " tool_choice: TOOL_CHOICE_NONE"), "");
}

TEST_F(GenerationTest, AConstrainedAnswerIsAllThatTheGrammarSaw) {
  workers[0]->Play({.reply = Join({Bytes(" a"), {kCallStart, kBos}, Bytes("\n"), {kTurnEnd}})});
  const auto response = Ask(Cat("ignore_eos: true max_tokens: 9 constraint { regex: '[^x]*' } ",
                                "chat { messages { role: 'user' } ", kTool, "}"));
  EXPECT_THAT(response.choices(0).text(), testing::StartsWith(" a<tool_call><s>\n"));
  EXPECT_THAT(LastSent().stop_tokens(), UnorderedElementsAre(kTurnEnd, kEndOfText));
  EXPECT_EQ(LastSent().min_tokens(), 9);
}

TEST_F(GenerationTest, ShowsEarlierCallsAndResultsToTheTemplate) {
  Ask(R"(max_tokens: 0 chat {
           messages { role: 'assistant' tool_calls { id: 'c' name: 'add' arguments_json: '{"a":1}' } }
           messages { role: 'tool' content: '2' tool_call_id: 'c' } })");
  EXPECT_THAT(LastPrompt(),
              HasSubstr(R"({"name": "add", "arguments": {"a": 1}}<|end|>;<|start|>tool:2#c)"));
}

TEST_F(GenerationTest, RefusesToolsThatTheTemplateWouldIgnore) {
  std::ofstream(folder / "chat_template.jinja") << "{{ messages[0].content }}";
  Start(0);
  const auto response = Generate(Proto{Cat("chat { messages { role: 'user' } ", kTool, "}")});
  EXPECT_EQ(FieldOf(response.status()), "chat.tools_json");
}

TEST_F(GenerationTest, NamesTheFieldAtFault) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "text"},
      {"tokens {}", "tokens"},
      {"tokens { ids: 320 }", "tokens"},
      {"tokens { ids: -1 }", "tokens"},
      {"chat {}", "chat.messages"},
      {"chat { messages {} }", "chat.messages"},
      {"chat { messages { role: 'u' } tools_json: '[' }", "chat.tools_json"},
      {"chat { messages { role: 'u' } tool_choice: TOOL_CHOICE_REQUIRED }", "chat.tool_choice"},
      {Cat("chat { messages { role: 'u' } required_tool: 'b' ", kTool, "}"), "chat.required_tool"},
      {"chat { messages { role: 'u' } template_kwargs_json: '1' }", "chat.template_kwargs_json"},
      {"text: 'x' model: 'other'", "model"},
      {"text: 'x' n: 0", "n"},
      {"text: 'x' n: 129", "n"},
      {"text: 'x' max_tokens: -1", "max_tokens"},
      {"text: 'x' max_tokens: 1 min_tokens: 2", "min_tokens"},
      {"text: 'x' logprobs: 21", "logprobs"},
      {"text: 'x' stop: ''", "stop"},
      {"text: 'x' stop_token_ids: 320", "stop_token_ids"},
      {"text: 'x' sampling { temperature: nan }", "sampling.temperature"},
      {"text: 'x' sampling { top_p: -0.1 }", "sampling.top_p"},
      {"text: 'x' prompt_alternatives: 21", "prompt_alternatives"},
      {"text: 'x' truncate_prompt_tokens: 0", "truncate_prompt_tokens"},
      {"context { name: 'c' } truncate_prompt_tokens: 1", "truncate_prompt_tokens"},
      {"text: 'x' sampling { repetition_penalty: 0 }", "sampling.repetition_penalty"},
      {"text: 'x' sampling { logit_bias { key: 999 value: 1 } }", "sampling.logit_bias"},
      {"context { name: 'c' } cache_salt: 's'", "cache_salt"},
      {"context { name: 'c' keep: true } n: 2", "n"},
      {"context { name: 'absent' }", "context.name"},
  };
  for (const auto& [request, field] : cases) {
    EXPECT_EQ(FieldOf(Generate(Proto{request}).status()), field) << request;
  }
  EXPECT_TRUE(workers[0]->tally().requests.empty());
  EXPECT_EQ(Metric("longleaf_request_errors_total"), std::size(cases));
}

TEST_F(GenerationTest, KeepsWithinTheLongestSequence) {
  workers[0]->EditState([](internal::GroupState& state) {
    state.set_max_sequence(8);
    state.set_incarnation(1);
  });
  ASSERT_TRUE(Eventually([&] { return coordinator->model().max_context() == 8; }));
  EXPECT_THAT(Generate(Proto{"text: '1234567'"}).status().ToString(),
              testing::AllOf(HasSubstr("prompt is too long"),
                             HasSubstr("This model's maximum context length is 8 tokens")));
  Ask("text: '123456789' truncate_prompt_tokens: -1");
  EXPECT_EQ(LastPrompt(), "3456789");
  Ask("text: '123456789' truncate_prompt_tokens: -1 max_tokens: 3");
  EXPECT_EQ(LastPrompt(), "56789");
  const auto response = Ask("text: '1234' max_tokens: 100");
  EXPECT_EQ(response.usage().completion_tokens(), 3);
  EXPECT_EQ(response.choices(0).finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST_F(GenerationTest, KeepsTenantsAndSaltsApart) {
  const auto cached = [&](const char* tenant, const char* salt) {
    const Proto request{
        Cat("max_tokens: 1 text: '", std::string(40, 'x'), "' cache_salt: '", salt, "'")};
    return Generate(request, {.tenant = tenant})->usage().cached_tokens();
  };
  EXPECT_EQ(cached("a", "b"), 0);
  EXPECT_EQ(cached("a", "b"), 32);
  EXPECT_EQ(cached("a", ""), 0);
  EXPECT_EQ(cached("ab", ""), 0);
  EXPECT_EQ(cached("c", "b"), 0);
}

TEST_F(GenerationTest, ASlowReaderPausesOnlyItsOwnSequence) {
  workers[0]->Play({.tokens_per_update = 64});
  const Pieces slow = coordinator->GenerateStream({}, Proto{"text: 'x' logprobs: 20"});
  ASSERT_TRUE(ReadPiece(slow).ok());
  int64_t sent = -1;
  ASSERT_TRUE(Eventually([&] {
    absl::SleepFor(absl::Milliseconds(200));
    return std::exchange(sent, workers[0]->tally().tokens_sent) == sent;
  }));
  EXPECT_LT(sent, 200'000);
  EXPECT_EQ(Ask("text: 'y' max_tokens: 3").usage().completion_tokens(), 3);
  EXPECT_LT((*ReadPiece(slow))->choices(0).logprobs_size(), 400);

  slow->Cancel();
  EXPECT_TRUE(absl::IsCancelled(ReadPiece(slow).status()));
  EXPECT_TRUE(Eventually([&] { return workers[0]->tally().open_streams == 0; }));
}

TEST_F(GenerationTest, LongPromptsHoldUpNoShortOne) {
  v1::TokenizeRequest huge;
  for (int i = 0; i < 200'000; ++i) huge.mutable_text()->append("word ");
  std::atomic<int> finished = 0;
  for (int i = 0; i < 6; ++i) coordinator->Tokenize({}, huge, [&](const auto&) { ++finished; });
  Ask("text: 'x' max_tokens: 1");
  EXPECT_LT(finished, 4);
  coordinator.reset();
  EXPECT_EQ(finished, 6);
}

TEST_F(GenerationTest, ReportsProgress) {
  const Proto request{
      Cat("return_progress: true max_tokens: 1 text: '", std::string(2000, 'x'), "'")};
  workers[0]->Play({.hold_at = 0});
  const Pieces stream = coordinator->GenerateStream({}, request);
  v1::Progress progress;
  while (progress.read_tokens() < 2001) progress = (*ReadPiece(stream))->progress();
  EXPECT_EQ(progress.prompt_tokens(), 2001);
}

TEST_F(GenerationTest, TheDeadlineReachesTheWorker) {
  workers[0]->Play({.hold_at = 1});
  const Caller caller{.deadline = absl::Now() + absl::Milliseconds(500)};
  EXPECT_TRUE(absl::IsDeadlineExceeded(Generate(Proto{"text: 'x'"}, caller).status()));
  EXPECT_TRUE(workers[0]->tally().had_deadline);
}

TEST_F(GenerationTest, CountsUnderThePrefixAndLogsNoPrompt) {
  options.metrics_prefix = "vllm:";
  Start(0);
  const std::string trace = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";
  ConfigureLogs(Severity::kDebug, LogFormat::kJson);
  testing::internal::CaptureStderr();
  ASSERT_TRUE(Generate(Proto{"text: 'secret' n: 2 max_tokens: 3"}, {"", "id-1", trace}).ok());
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, testing::AllOf(HasSubstr("id-1"), HasSubstr(trace), Not(HasSubstr("secret"))));
  EXPECT_EQ(LastSent().traceparent(), trace);

  EXPECT_EQ(Metric("vllm:prompt_tokens_total"), 7);
  EXPECT_EQ(Metric("vllm:generation_tokens_total"), 6);
  EXPECT_EQ(Metric("vllm:request_success_total", "length"), 2);
  EXPECT_EQ(Metric("vllm:time_to_first_token_seconds"), 1);
  EXPECT_EQ(Metric("vllm:inter_token_latency_seconds"), 4);
  EXPECT_EQ(Metric("vllm:e2e_request_latency_seconds"), 1);
  EXPECT_EQ(Metric("vllm:groups", "ready"), 1);
}

TEST_F(GenerationTest, ServesTokenIdsWithoutATokenizerOnlyIfTold) {
  std::filesystem::remove(folder / "tokenizer.json");
  EXPECT_THAT(Create().ToString(), HasSubstr("tokenizer.json"));
  options.tokenizer_optional = true;
  Start(0);
  EXPECT_EQ(Ask("tokens { ids: 5 } max_tokens: 2").usage().completion_tokens(), 2);
  EXPECT_EQ(FieldOf(Generate(Proto{"text: 'x'"}).status()), "text");
}

}  // namespace
}  // namespace longleaf
