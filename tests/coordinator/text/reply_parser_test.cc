#include "coordinator/text/reply_parser.h"

#include <gtest/gtest.h>

#include <random>

namespace longleaf {

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "content [" << reply.content << "] reasoning [" << reply.reasoning << "]";
  for (const ToolCall& call : reply.tool_calls) *out << " " << call.name << call.arguments;
}

namespace {

constexpr ReplyFormat kQwen{ToolFormat::kHermes, Reasoning::kMayOpen};
constexpr ReplyFormat kThinking{ToolFormat::kHermes, Reasoning::kOpen};
constexpr ReplyFormat kLlama{ToolFormat::kLlama3};

const std::string kJson = R"({"name": "f", "parameters": {"a": "}\"</tool_call>é"}})";
const std::string kTagged = "<tool_call>\n" + kJson + "\n</tool_call>";
const ToolCall kCall{"f", R"({"a":"}\"</tool_call>é"})"};

Reply Parse(ReplyFormat format, std::string_view text) {
  ReplyParser parser(format);
  Reply reply = parser.Feed(text);
  reply.Append(parser.Finish());
  return reply;
}

TEST(ReplyParser, SplitsOffReasoning) {
  EXPECT_EQ(Parse(kQwen, "\n<think>\na\n\nb\n</think>\n\nc\n"), (Reply{"c\n", "a\n\nb"}));
  EXPECT_EQ(Parse(kThinking, "a</think>b</think>"), (Reply{"b</think>", "a"}));
  EXPECT_EQ(Parse(kThinking, "cut </thi"), (Reply{"", "cut </thi"}));
  EXPECT_EQ(Parse(kThinking, kTagged), (Reply{"", kTagged}));
  EXPECT_EQ(Parse(kQwen, " a <think>b</think>"), Reply{" a <think>b</think>"});
}

TEST(ReplyParser, FollowsTheTemplatesTags) {
  constexpr ReplyFormat kMiniMax{.reasoning = Reasoning::kMayOpen, .tags = kMiniMaxTags};
  EXPECT_EQ(Parse(kMiniMax, "<mm:think>a</think></mm:think>b"), (Reply{"b", "a</think>"}));
  EXPECT_EQ(Parse(kMiniMax, "</mm:think>b</mm:think>"), Reply{"b</mm:think>"});
  EXPECT_EQ(Parse(kMiniMax, "<think>a</think>"), Reply{"<think>a</think>"});
  EXPECT_EQ(Parse(kQwen, "</think>b"), Reply{"</think>b"});
}

TEST(ReplyParser, FindsCalls) {
  EXPECT_EQ(Parse(kQwen, "<think>a</think>b\n" + kTagged + "\n" + kTagged + "\n"),
            (Reply{"b", "a", {kCall, kCall}}));
  EXPECT_EQ(Parse(kQwen, "a <" + kTagged + " b"), (Reply{"a < b", "", {kCall}}));
  EXPECT_EQ(Parse(kLlama, "\n" + kJson + "; " + kJson), (Reply{"", "", {kCall, kCall}}));
  EXPECT_EQ(Parse(kLlama, "a<|python_tag|> " + kJson), (Reply{"a", "", {kCall}}));
  const Reply bare{"", "", {{"f", "{}"}}};
  EXPECT_EQ(Parse(kQwen, R"(<tool_call>{"name": "f"}</tool_call>)"), bare);
  EXPECT_EQ(Parse(kQwen, R"(<tool_call>{"name": "f", "arguments": "{}"}</tool_call>)"), bare);
}

TEST(ReplyParser, AMalformedCallIsContent) {
  for (const std::string json : {"", "[]", "{oops}", R"({"name": 1, "arguments": {}})",
                                 R"({"name": "f", "arguments": 1})", "{\"name\": \"f}\n"}) {
    const std::string broken = "a\n<tool_call>" + json + "</tool_call>";
    EXPECT_EQ(Parse(kQwen, broken + kTagged), (Reply{broken, "", {kCall}}));
    EXPECT_EQ(Parse(kLlama, json + " b"), Reply{json + " b"});
  }
  for (const std::string& text : {std::string(R"({"name": "Ada"})"), "Try " + kJson,
                                  std::string("<|python_tag|>print({})")}) {
    EXPECT_EQ(Parse(kLlama, text), Reply{text});
  }
}

TEST(ReplyParser, ACutCallIsContent) {
  for (const auto& [format, call] : {std::pair(kQwen, kTagged), std::pair(kLlama, kJson)}) {
    for (size_t size = 0; size < call.size(); ++size) {
      const std::string text = " " + call.substr(0, size);
      EXPECT_EQ(Parse(format, text), Reply{text});
    }
  }
}

TEST(ReplyParser, HoldsBackOnlyWhatIsInDoubt) {
  ReplyParser parser(kQwen);
  EXPECT_EQ(parser.Feed("<think>a"), (Reply{"", "a"}));
  EXPECT_EQ(parser.Feed("</think>b <to"), Reply{"b"});
  EXPECT_EQ(parser.Feed("p"), Reply{" <top"});
  EXPECT_EQ(parser.Feed(kTagged), (Reply{"", "", {kCall}}));
  EXPECT_EQ(ReplyParser({}).Feed(" <think> "), Reply{" <think> "});
}

TEST(ReplyParser, AForcedPrefixLeadsToACall) {
  for (const ReplyFormat format : {kQwen, kThinking, kLlama}) {
    const std::string end = format.tools == ToolFormat::kHermes ? " {}}\n</tool_call>" : " {}}";
    EXPECT_EQ(Parse(format, *ForcedCallPrefix(format, "a\"b") + end),
              (Reply{"", "", {{"a\"b", "{}"}}}));
    EXPECT_EQ(Parse(format, *ForcedCallPrefix(format) + "g\", \"arguments\":" + end),
              (Reply{"", "", {{"g", "{}"}}}));
  }
  EXPECT_FALSE(ForcedCallPrefix({}).ok());
}

TEST(ReplyParser, AnyCuttingGivesTheSameReply) {
  const std::vector<std::string> words = {"<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "<|python_tag|>",
                                          "<",
                                          "{",
                                          "}",
                                          "\"",
                                          "\\",
                                          " ",
                                          "\n",
                                          ";",
                                          "é",
                                          kJson,
                                          kTagged};
  std::mt19937 random(1);
  size_t calls = 0;
  for (int round = 0; round < 3000; ++round) {
    const ReplyFormat format{static_cast<ToolFormat>(random() % 3),
                             static_cast<Reasoning>(random() % 3)};
    std::string text;
    for (size_t count = random() % 10; count > 0; --count) text += words[random() % words.size()];
    ReplyParser parser(format);
    Reply reply;
    for (size_t at = 0, size = 0; at < text.size(); at += size) {
      size = random() % 8;
      reply.Append(parser.Feed(text.substr(at, size)));
    }
    reply.Append(parser.Finish());
    ASSERT_EQ(reply, Parse(format, text)) << text;
    calls += reply.tool_calls.size();
  }
  EXPECT_GT(calls, 100u);
}

}  // namespace
}  // namespace longleaf
