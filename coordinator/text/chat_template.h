// A checkpoint's chat template: turns messages into the prompt that transformers would build.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "coordinator/text/reply.h"

namespace longleaf {

struct Chat {
  // An array of objects. A call's `arguments` may be an object or, as OpenAI sends it, JSON text.
  Json messages;
  Json tools;   // An array of objects, or null.
  Json kwargs;  // An object of further variables, such as enable_thinking, or null.
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // Needs add_generation_prompt to be false.
  // If set, it is applied to every string and key in the messages, the tools and the kwargs.
  std::function<void(std::string&)> escape;
  // Templates pass over the calls and roles that they do not know. With this, Render finds a form
  // in which the template shows them, or fails.
  bool must_show_all = false;
  // Sets the variables by which templates choose how much to reason, unless `kwargs` does.
  std::string reasoning_effort;
};

// What a reply's parser and grammar need of a Chat's `tools`.
std::vector<Tool> DescribeTools(const Json& tools);

// What the user puts in place of the checkpoint's own.
struct TemplateOverrides {
  std::filesystem::path file;  // Jinja, or JSON with a member `chat_template`.
  const ToolFormat* tool_format = nullptr;
};

// Immutable and cheap to copy; any thread may call it.
class ChatTemplate {
 public:
  // Takes the first of chat_template.jinja, chat_template.json and tokenizer_config.json that has
  // a template. A folder with none loads, and then Render fails. Errors name the file and line.
  static absl::StatusOr<ChatTemplate> Load(const std::filesystem::path& folder,
                                           const TemplateOverrides& overrides = {});

  // The prompt holds its own special tokens, so tokenize it without adding any. Fails with
  // INVALID_ARGUMENT if the chat is malformed, the template refuses it, or a limit is passed.
  absl::StatusOr<std::string> Render(Chat chat) const;

  bool exists() const;

  // The text of the tokenizer's end token; empty if it names none.
  std::string eos_token() const;

  // How the model writes calls; null if the template shows no format that is known.
  const ToolFormat* tool_format() const;

  // Whether a prompt with these tools is no other than one without.
  bool IgnoresTools(const Json& tools, const Json& kwargs) const;

  // How to parse the reply to a rendered prompt. Calls are looked for only if it offers tools.
  ReplyFormat FormatOfReply(std::string_view prompt, std::vector<Tool> tools) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace longleaf
