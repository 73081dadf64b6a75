#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "coordinator/http/block_writer.h"
#include "coordinator/http/conversation.h"
#include "coordinator/http/responses.h"

namespace longleaf {
namespace {

// Arguments of another shape are passed on as they are, for the tool to object to.
std::string CustomInput(const std::string& arguments) {
  const Json parsed = ParseJson(arguments).value_or(Json());
  const auto input = parsed.find("input");
  return input != parsed.end() && input->is_string() ? input->get<std::string>() : arguments;
}

Json Usage(const v1::Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens()},
          {"input_tokens_details",
           {{"cached_tokens", usage.cached_tokens()}, {"cache_write_tokens", 0}}},
          {"output_tokens", usage.completion_tokens()},
          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens()}}},
          {"total_tokens", usage.prompt_tokens() + usage.completion_tokens()}};
}

class ResponseWriter final : public BlockWriter {
 public:
  explicit ResponseWriter(ResponsePlan plan) : plan_(std::move(plan)) {}

  // Clients look for one event or the other.
  std::string ErrorEvents(const HttpError& error) override {
    const Json cause = {{"code", error.status == 429 ? "rate_limit_exceeded" : "server_error"},
                        {"message", error.message}};
    Json members = cause;
    members["param"] = nullptr;
    members["error"] = cause;
    const std::string first = Typed("error", members);
    return first + Lifecycle("response.failed", Print({{"status", "failed"}, {"error", cause}}));
  }

  size_t kept_bytes() const override {
    size_t bytes = BlockWriter::kept_bytes() + plan_.earlier.size() + plan_.added.size();
    for (const auto& [key, value] : plan_.echoed) bytes += value.size();
    return bytes;
  }

 private:
  std::string OnStart() override {
    const std::string response = Print({{"status", "in_progress"}});
    const std::string created = Lifecycle("response.created", response);
    return created + Lifecycle("response.in_progress", response);
  }

  std::string OnOpen(const Block& block) override {
    std::string events = Typed("response.output_item.added",
                               {{"output_index", block.index}, {"item", Item(block, true)}});
    if (block.kind == Block::kCall) return events;
    return events + About(block, "response.content_part.added", {{"part", Part(block)}});
  }

  std::string OnDelta(const Block& block, const std::string& text) override {
    if (block.kind == Block::kReasoning) {
      return About(block, "response.reasoning_text.delta", {{"delta", text}});
    }
    if (block.kind == Block::kText) {
      return About(block, "response.output_text.delta",
                   {{"delta", text}, {"logprobs", Json::array()}});
    }
    if (ToolOf(block).custom) return "";
    return About(block, "response.function_call_arguments.delta", {{"delta", text}});
  }

  std::string OnClose(const Block& block) override {
    std::string events;
    if (block.kind == Block::kReasoning) {
      events = About(block, "response.reasoning_text.done", {{"text", block.text}});
    } else if (block.kind == Block::kText) {
      events = About(block, "response.output_text.done",
                     {{"text", block.text}, {"logprobs", Json::array()}});
    } else if (const OfferedTool tool = ToolOf(block); tool.custom) {
      const std::string input = CustomInput(block.text);
      events = About(block, "response.custom_tool_call_input.delta", {{"delta", input}});
      events += About(block, "response.custom_tool_call_input.done", {{"input", input}});
    } else {
      events = About(block, "response.function_call_arguments.done",
                     {{"name", tool.name}, {"arguments", block.text}});
    }
    if (block.kind != Block::kCall) {
      events += About(block, "response.content_part.done", {{"part", Part(block)}});
    }
    return events + Typed("response.output_item.done",
                          {{"output_index", block.index}, {"item", Item(block, false)}});
  }

  std::string OnEnd() override {
    return Lifecycle(cut_short() ? "response.incomplete" : "response.completed", OnWhole());
  }

  // Stores the response, before the client can have heard that it is complete.
  std::string OnWhole() override {
    Json members = {{"status", cut_short() ? "incomplete" : "completed"},
                    {"output", Json::array()},
                    {"usage", Usage(facts().usage())}};
    if (cut_short()) members["incomplete_details"] = {{"reason", "max_output_tokens"}};
    for (const Block& block : blocks()) {
      // Clients run every call in a completed response, and a malformed one is there as text.
      if (!block.unfinished || cut_short()) members["output"].push_back(Item(block, false));
    }
    AddSeedAndContext(facts(), members);
    std::string body = Print(members);
    if (plan_.stores) {
      // Serialized messages that are joined read as one.
      plan_.place.store->Put(plan_.place.tenant, id(),
                             {body, Cat(plan_.earlier, plan_.added, Reply().SerializeAsString())});
    }
    return body;
  }

  v1::Chat Reply() const {
    v1::Chat chat;
    // A request that only warms the cache has no turn of the assistant's.
    if (blocks().empty() && facts().usage().completion_tokens() == 0) return chat;
    v1::Message& reply = *chat.add_messages();
    reply.set_role("assistant");
    for (const Block& block : blocks()) {
      if (block.kind == Block::kReasoning) reply.mutable_reasoning()->append(block.text);
      if (block.kind == Block::kText) reply.mutable_content()->append(block.text);
      if (block.kind == Block::kCall && !block.unfinished) {
        AddCall(chat, block.call_id, block.name, block.text);
      }
    }
    return chat;
  }

  std::string Print(const Json& members) const {
    Json response = {{"id", id()},
                     {"object", "response"},
                     {"created_at", created_},
                     {"model", facts().model()},
                     {"output", Json::array()},
                     {"error", nullptr},
                     {"incomplete_details", nullptr},
                     {"usage", nullptr},
                     {"store", plan_.stores}};
    response.update(members);
    std::string text = Dump(response);
    for (const auto& [key, value] : plan_.echoed) AddMember(text, key, value);
    return text;
  }

  static Json Part(const Block& block) {
    if (block.kind == Block::kReasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", Json::array()}};
  }

  Json Item(const Block& block, bool opening) const {
    const bool cut =
        block.kind == Block::kCall ? block.unfinished : cut_short() && &block == &blocks().back();
    Json item = {{"id", ItemId(block)},
                 {"status", opening ? "in_progress"
                            : cut   ? "incomplete"
                                    : "completed"}};
    if (block.kind != Block::kCall) {
      item.update(block.kind == Block::kText
                      ? Json{{"type", "message"}, {"role", "assistant"}}
                      : Json{{"type", "reasoning"}, {"summary", Json::array()}});
      item["content"] = opening ? Json::array() : Json::array({Part(block)});
      return item;
    }
    const OfferedTool tool = ToolOf(block);
    item.update(tool.custom ? Json{{"type", "custom_tool_call"}, {"input", CustomInput(block.text)}}
                            : Json{{"type", "function_call"}, {"arguments", block.text}});
    item["call_id"] = block.call_id;
    item["name"] = tool.name;
    if (!tool.space.empty()) item["namespace"] = tool.space;
    return item;
  }

  std::string Data(const char* type, const Json& members) {
    Json data = {{"type", type}, {"sequence_number", sequence_number_++}};
    data.update(members);
    return Dump(data);
  }

  std::string Typed(const char* type, const Json& members) {
    return Event(type, Data(type, members));
  }

  std::string About(const Block& block, const char* type, Json members) {
    members["item_id"] = ItemId(block);
    members["output_index"] = block.index;
    if (block.kind != Block::kCall) members["content_index"] = 0;
    return Typed(type, members);
  }

  std::string Lifecycle(const char* type, const std::string& response) {
    std::string data = Data(type, Json::object());
    AddMember(data, "response", response);
    return Event(type, data);
  }

  // A model may call a function that it was not offered.
  OfferedTool ToolOf(const Block& block) const {
    const auto found = plan_.tools.find(block.name);
    return found == plan_.tools.end() ? OfferedTool{block.name} : found->second;
  }

  std::string ItemId(const Block& block) const {
    constexpr const char* kPrefixes[] = {"rs_", "msg_", "fc_"};
    return Cat(kPrefixes[block.kind], plan_.place.id, "_", block.index);
  }

  std::string id() const { return Cat("resp_", plan_.place.id); }
  bool cut_short() const { return ending().finish_reason() == v1::FINISH_REASON_LENGTH; }

  const ResponsePlan plan_;
  const int64_t created_ = absl::ToUnixSeconds(absl::Now());
  int sequence_number_ = 0;
};

}  // namespace

std::unique_ptr<AnswerWriter> MakeResponseWriter(ResponsePlan plan) {
  return std::make_unique<ResponseWriter>(std::move(plan));
}

}  // namespace longleaf
