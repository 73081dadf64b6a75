#include "coordinator/text/reply_parser.h"

#include <gtest/gtest.h>

#include <random>

#include "base/status.h"

namespace longleaf {

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "content [" << reply.content << "] reasoning [" << reply.reasoning << "]";
  for (const ToolCall& call : reply.tool_calls) *out << " " << call.name << call.arguments;
}

namespace {

ReplyFormat Format(std::string_view name, const std::string& parameters = "null",
                   Held held = Held::kNothing) {
  return {.calls = FindToolFormat(name), .tools = {{"f", *ParseJson(parameters)}}, .held = held};
}

const ReplyFormat kQwen{FindToolFormat("hermes"), Reasoning::kMayOpen};
const ReplyFormat kThinking{FindToolFormat("hermes"), Reasoning::kOpen};
const ReplyFormat kLlama = Format("llama3_json");

const std::string kJson = R"({"name": "f", "parameters": {"a": "}\"</tool_call>é"}})";
const std::string kTagged = "<tool_call>\n" + kJson + "\n</tool_call>";
const ToolCall kCall{"f", R"({"a":"}\"</tool_call>é"})"};

Reply ParseWithPieces(const ReplyFormat& format, std::string_view text) {
  ReplyParser parser(format);
  Reply reply = parser.Feed(text);
  reply.Append(parser.Finish());
  return reply;
}

// Checks that each call is its pieces, joined, and leaves out those and the indexes.
Reply Parse(const ReplyFormat& format, std::string_view text) {
  Reply reply = ParseWithPieces(format, text);
  for (ToolCall& call : reply.tool_calls) {
    EXPECT_EQ(call, reply.call_pieces.at(call.index));
    call.index = 0;
  }
  reply.call_pieces.clear();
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
  const ReplyFormat kMiniMax{.reasoning = Reasoning::kMayOpen, .tags = kMiniMaxTags};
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
    for (size_t size = 0; size <= call.rfind('}'); ++size) {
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
  EXPECT_EQ(parser.Feed(R"(<tool_call>{"name": "f", "arguments": {"a": "b)"),
            (Reply{.call_pieces = {{"f", R"({"a":"b)"}}}));
  EXPECT_EQ(parser.Feed("\"}}"), (Reply{"", "", {{"f", R"({"a":"b"})"}}, {{"", "\"}"}}}));
  EXPECT_EQ(ReplyParser(ReplyFormat()).Feed(" <think> "), Reply{" <think> "});
}

TEST(ReplyParser, TakesEachFamilysVariations) {
  const ToolCall call{"f", R"({"a":[1]})"};
  const std::pair<const char*, const char*> cases[] = {
      {"granite",
       R"(<|tool_call|>[{"arguments": {"a": [1]}, "name": "f"}, {"name":"f","arguments":{"a":[1]}}])"},
      {"granite",
       "\n[\n {\"name\": \"f\", \"arguments\": {\"a\": [1]}}, {\"name\": \"f\", \"parameters\": "
       "{\"a\": [1]}}\n]\n"},
      {"mistral_json",
       R"([TOOL_CALLS] [{"name": "f", "arguments": {"a": [1]}, "id": "x"}, {"name": "f", "arguments": {"a": [1]}})"},
      {"mistral",
       R"([TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": [1]}[TOOL_CALLS] f[ARGS] {"a": [1]})"}};
  for (const auto& [name, text] : cases) {
    EXPECT_EQ(Parse(Format(name), text), (Reply{"", "", {call, call}})) << text;
  }
  for (const std::string text : {"[a](b)", "[1, 2]", "[]", R"([{"name": "Ada"}])"}) {
    EXPECT_EQ(Parse(Format("granite"), text), Reply{text});
  }
}

TEST(ReplyParser, DropsTheTagsAroundGranitesAnswer) {
  const ReplyFormat format{.reasoning = Reasoning::kMayOpen, .tags = kGraniteTags};
  EXPECT_EQ(Parse(format, "<think>a</think>\n<response> b </response>\n"), (Reply{"b", "a"}));
  EXPECT_EQ(Parse(format, "<think>a</think><b></response>"), (Reply{"<b></response>", "a"}));
  EXPECT_EQ(Parse(format, "<response>b</response>"), Reply{"<response>b</response>"});
}

TEST(ReplyParser, TurnsGemmasArgumentsIntoJson) {
  const ReplyFormat format = Format("gemma4");
  const auto call = [](std::string_view text) {
    return Cat("<|tool_call>call:f", text, "<tool_call|>");
  };
  const std::pair<const char*, const char*> cases[] = {
      {"{}", "{}"},
      {R"({a b:<|"|>\"<|}:<tool_call|><<|"|>})", R"({"a b":"\\\"<|}:<tool_call|><"})"},
      {"{ a : [ -1.5e3 , {b:None}, [] ],\nc:true }", R"({"a":[-1.5e3,{"b":null},[]],"c":true})"},
      {R"({<|"|>a<|"|>:"\"}","b":<|"|><|"|>})", R"({"a":"\"}","b":""})"}};
  for (const auto& [text, json] : cases) {
    EXPECT_EQ(Parse(format, call(text) + call(text)), (Reply{"", "", {{"f", json}, {"f", json}}}));
  }
  for (const char* text : {"{a:oops}", "{a:[1}}", "{a:<|x}", "{a:1 2}", "{a:é}", "{a}"}) {
    EXPECT_EQ(Parse(format, call(text)), Reply{call(text)});
  }
  ReplyParser parser(format);
  EXPECT_EQ(parser.Feed("<|tool_call>call:f{a:<|\"|>b\n<|"),
            (Reply{.call_pieces = {{"f", R"({"a":"b\n)"}}}));
}

ReplyFormat Harmony(Held held = Held::kNothing) {
  ReplyFormat format = Format("harmony", "null", held);
  format.reasoning = Reasoning::kMayOpen;
  format.harmony = true;
  return format;
}

const std::string kAnalysis = "<|channel|>analysis<|message|>";
const std::string kFinal = "<|channel|>final<|message|>";
const std::string kNext = "<|end|><|start|>assistant";

TEST(ReplyParser, SortsHarmonysMessagesByChannel) {
  const std::string preamble = "<|channel|>commentary<|message|>";
  EXPECT_EQ(Parse(Harmony(), Cat(kAnalysis, "a", kNext, preamble, "b", kNext, kAnalysis, "c", kNext,
                                 kFinal, " d <|x")),
            (Reply{"b\n d <|x", "a\nc"}));
  EXPECT_EQ(Parse(Harmony(), kAnalysis + "a" + kNext + "<|channel|>fin"), (Reply{"", "a"}));
  EXPECT_EQ(Parse(Harmony(), " to=browser.open" + kAnalysis + "{}"), (Reply{"", "{}"}));
  EXPECT_EQ(Parse(Harmony(), " today"), Reply{" today"});
  EXPECT_EQ(Parse(Harmony(Held::kAll), kFinal + "a<|end|>"), Reply{"a<|end|>"});
}

TEST(ReplyParser, FindsHarmonysRecipientInEitherPlace) {
  for (const std::string header :
       {" to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json", "<|channel|>analysis to=f"}) {
    const std::string start = Cat(kAnalysis, "a", kNext, header, "<|message|>");
    EXPECT_EQ(Parse(Harmony(), start + "{\"a\": \"<|end|>\"}\n<|call|>"),
              (Reply{"", "a", {{"f", R"({"a":"<|end|>"})"}}}));
    EXPECT_EQ(Parse(Harmony(), start + "{oops<|call|>"), (Reply{"{oops", "a"}));
    const ReplyFormat format = Harmony();
    EXPECT_EQ(ReplyParser(format).Feed(start + "{\"a"), (Reply{"", "a", {}, {{"f", "{\"a"}}}));
  }
}

std::string QwenValue(const std::string& schema, const std::string& text,
                      Held held = Held::kNothing) {
  const Reply reply = Parse(
      Format("qwen3_coder",
             Cat(R"({"$defs": {"n": {"type": "integer"}}, "properties": {"a": )", schema, "}}"),
             held),
      Cat("<tool_call>\n<function=f>\n<parameter=a>", text,
          "</parameter>\n<parameter=a>again</parameter></function>\n</tool_call>"));
  const std::string& arguments = reply.tool_calls.at(0).arguments;
  return arguments.substr(5, arguments.size() - 6);
}

TEST(ReplyParser, TheSchemaGivesXmlItsTypes) {
  const std::string string = R"({"type": "string"})";
  EXPECT_EQ(QwenValue(string, "\n007\n"), R"("007")");
  EXPECT_EQ(QwenValue(string, "\n\n  a\"<b>\n\n"), R"("\n  a\"<b>\n")");
  EXPECT_EQ(QwenValue(string, "\n"), R"("")");
  EXPECT_EQ(QwenValue(R"({"$ref": "#/$defs/n"})", "\n7\n"), "7");
  EXPECT_EQ(QwenValue(R"({"$ref": "#/$defs/n"})", "\nseven\n"), R"("seven")");
  EXPECT_EQ(QwenValue(R"({"$ref": "#/properties/a"})", "\nTrue\n"), "true");
  EXPECT_EQ(QwenValue(R"({"type": ["string", "null"]})", "\nNone\n"), "null");
  EXPECT_EQ(QwenValue(R"({"type": ["string", "null"]})", "\n7\n"), R"("7")");
  EXPECT_EQ(QwenValue(R"({"enum": ["1", 2]})", " 1\t"), R"("1")");
  EXPECT_EQ(QwenValue(R"({"type": "array"})", "\n[\"</parameter>\"]\n"), R"(["</parameter>"])");
  const std::string pair = R"({"type": "string", "minLength": 2, "maxLength": 2})";
  EXPECT_EQ(QwenValue(pair, "\tab ", Held::kAll), R"("ab")");
  EXPECT_EQ(QwenValue(pair, "\né", Held::kAll), R"("\né")");
}

TEST(ReplyParser, StreamsAnXmlString) {
  const ReplyFormat format = Format("qwen3_coder", R"({"properties": {"a": {"type": "string"}}})");
  ReplyParser parser(format);
  EXPECT_EQ(parser.Feed("<tool_call>\n<function=f>\n<parameter=a>\nb\n</par"),
            (Reply{.call_pieces = {{"f", R"({"a":"b)"}}}));
  EXPECT_EQ(parser.Feed("t"), (Reply{.call_pieces = {{"", R"(\n</part)"}}}));
}

TEST(ReplyParser, NothingInAConstrainedAnswerIsAMarker) {
  ReplyFormat format = Format("hermes", "null", Held::kAll);
  format.reasoning = Reasoning::kMayOpen;
  for (const std::string& answer : {" " + kTagged + " ", std::string(" <think>a</think>\n")}) {
    EXPECT_EQ(Parse(format, answer), Reply{answer});
    EXPECT_EQ(Parse(format, "<think>a</think>\n\n" + answer), (Reply{answer, "a"}));
  }
  const ReplyFormat bare = Format("llama3_json", "null", Held::kAll);
  const std::string person = R"({"name": "Ada", "parameters": {}})";
  EXPECT_EQ(Parse(bare, person), Reply{person});
  EXPECT_EQ(Parse(bare, kJson), (Reply{"", "", {kCall}}));
}

// Also: no text is lost unless there is a call, and a call's arguments are an object.
TEST(ReplyParser, AnyCuttingGivesTheSameReply) {
  std::mt19937 random(1);
  for (const ToolFormat& calls : ToolFormats()) {
    const std::string ns = "]<]minimax[>[";
    const std::string head =
        Cat(calls.harmony ? kNext + " " : "", calls.marker, calls.open, calls.CallHead("f"));
    const std::string tail = Cat(calls.call_close, calls.close);
    const bool xml = calls.arguments == ArgumentSyntax::kQwenXml ||
                     calls.arguments == ArgumentSyntax::kMiniMaxXml;
    const std::string arguments = xml ? "" : "{}";
    const std::vector<std::string> words = {"<think>",
                                            "</think>",
                                            "<",
                                            "{",
                                            "}",
                                            "[",
                                            "\"",
                                            "\\",
                                            " ",
                                            "\n",
                                            ";",
                                            "é",
                                            "1",
                                            kJson,
                                            std::string(calls.marker),
                                            head,
                                            head,
                                            tail,
                                            tail,
                                            head + arguments + tail,
                                            kAnalysis,
                                            "{a:",
                                            std::string(kGemmaQuote),
                                            "<parameter=a>",
                                            "</parameter>",
                                            ns + "<a>",
                                            ns + "<item>",
                                            ns + "</a>"};
    size_t found = 0;
    for (int round = 0; round < 1000; ++round) {
      ReplyFormat format =
          Format(calls.name, round % 2 ? "null" : R"({"properties": {"a": {"type": "string"}}})");
      format.reasoning = static_cast<Reasoning>(random() % 3);
      format.harmony = calls.harmony;
      std::string text;
      for (size_t count = random() % 12; count > 0; --count) text += words[random() % words.size()];
      ReplyParser parser(format);
      Reply reply;
      for (size_t at = 0, size = 0; at < text.size(); at += size) {
        size = random() % 8;
        reply.Append(parser.Feed(text.substr(at, size)));
      }
      reply.Append(parser.Finish());
      ASSERT_EQ(reply, ParseWithPieces(format, text)) << text;
      if (!format.harmony && format.reasoning == Reasoning::kNone && reply.tool_calls.empty()) {
        ASSERT_EQ(reply.content, text);
      }
      for (const ToolCall& call : reply.tool_calls) {
        ASSERT_TRUE(ParseJson(call.arguments).value_or(Json()).is_object()) << text;
      }
      found += reply.tool_calls.size();
    }
    EXPECT_GT(found, 50u) << calls.name;
  }
}

}  // namespace
}  // namespace longleaf
