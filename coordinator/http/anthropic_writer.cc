#include <utility>

#include "base/status.h"
#include "coordinator/http/anthropic.h"
#include "coordinator/http/block_writer.h"

namespace longleaf {
namespace {

// Nothing checks it, but some clients send back only the thinking that has one.
constexpr char kSignature[] = "unsigned";

class MessageWriter final : public BlockWriter {
 public:
  MessageWriter(std::string_view id, int max_tokens)
      : id_(Cat("msg_", id)), max_tokens_(max_tokens) {}

  std::string ErrorEvents(const HttpError& error) override {
    return Event("error", ErrorResponse(error, ErrorShape::kAnthropic).body);
  }

 private:
  std::string OnStart() override {
    // How much of the prompt was cached is known only at the end.
    v1::Usage usage;
    usage.set_prompt_tokens(facts().progress().prompt_tokens());
    Json message = Envelope();
    message["content"] = Json::array();
    message.update({{"stop_reason", nullptr}, {"stop_sequence", nullptr}, {"usage", Usage(usage)}});
    return Typed("message_start", {{"message", std::move(message)}});
  }

  std::string OnOpen(const Block& block) override {
    Json content = Content(block, "");
    if (block.kind == Block::kCall) content["input"] = Json::object();
    return Typed("content_block_start", {{"index", block.index}, {"content_block", content}});
  }

  std::string OnDelta(const Block& block, const std::string& text) override {
    if (block.kind == Block::kReasoning) return Delta(block, "thinking_delta", "thinking", text);
    if (block.kind == Block::kText) return Delta(block, "text_delta", "text", text);
    return Delta(block, "input_json_delta", "partial_json", text);
  }

  std::string OnClose(const Block& block) override {
    const bool signs = block.kind == Block::kReasoning;
    return (signs ? Delta(block, "signature_delta", "signature", kSignature) : "") +
           Typed("content_block_stop", {{"index", block.index}});
  }

  std::string OnEnd() override {
    Json last = {{"delta", Stop()}, {"usage", Usage(facts().usage())}};
    AddSeedAndContext(facts(), last);
    return Typed("message_delta", last) + Typed("message_stop", Json::object());
  }

  std::string OnWhole() override {
    Json message = Envelope();
    message.update(Stop());
    message["usage"] = Usage(facts().usage());
    AddSeedAndContext(facts(), message);
    std::string text = Dump(message);
    AddMember(text, "content", ListText(blocks(), WholeContent));
    return text;
  }

  // Arguments stay text, since parsing them would round or refuse a large number.
  static std::string WholeContent(const Block& block) {
    std::string text = Dump(Content(block, kSignature));
    if (block.kind == Block::kCall) AddMember(text, "input", block.text);
    return text;
  }

  static std::string Typed(const char* type, const Json& members) {
    Json data = {{"type", type}};
    data.update(members);
    return Event(type, Dump(data));
  }

  static std::string Delta(const Block& block, const char* type, const char* key,
                           const std::string& text) {
    return Typed("content_block_delta",
                 {{"index", block.index}, {"delta", {{"type", type}, {key, text}}}});
  }

  // A call's is without its input.
  static Json Content(const Block& block, const char* signature) {
    if (block.kind == Block::kText) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Block::kReasoning) {
      return {{"type", "thinking"}, {"thinking", block.text}, {"signature", signature}};
    }
    return {{"type", "tool_use"}, {"id", block.call_id}, {"name", block.name}};
  }

  // Here, unlike in OpenAI's APIs, the input does not include what was cached.
  static Json Usage(const v1::Usage& usage) {
    return {{"input_tokens", usage.prompt_tokens() - usage.cached_tokens()},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", usage.cached_tokens()},
            {"output_tokens", usage.completion_tokens()},
            {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens()}}}};
  }

  Json Envelope() const {
    return {{"id", id_}, {"type", "message"}, {"role", "assistant"}, {"model", facts().model()}};
  }

  const char* StopReason() const {
    if (ending().finish_reason() == v1::FINISH_REASON_TOOL_CALLS) return "tool_use";
    if (ending().finish_reason() == v1::FINISH_REASON_LENGTH) {
      const bool asked = facts().usage().completion_tokens() >= max_tokens_;
      return asked ? "max_tokens" : "model_context_window_exceeded";
    }
    return ending().has_stop_string() ? "stop_sequence" : "end_turn";
  }

  Json Stop() const {
    return {{"stop_reason", StopReason()},
            {"stop_sequence", ending().has_stop_string() ? Json(ending().stop_string()) : Json()}};
  }

  const std::string id_;
  const int max_tokens_;
};

}  // namespace

std::unique_ptr<AnswerWriter> MakeMessageWriter(std::string_view id, int max_tokens) {
  return std::make_unique<MessageWriter>(id, max_tokens);
}

}  // namespace longleaf
