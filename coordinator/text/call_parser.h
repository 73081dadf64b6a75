#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "coordinator/text/gemma_arguments.h"
#include "coordinator/text/reply.h"
#include "coordinator/text/scanning.h"
#include "coordinator/text/xml_arguments.h"

namespace longleaf {

// Reads a reply's blocks of calls, one byte at a time.
class CallParser {
 public:
  // What a block leaves once it has ended.
  struct Rest {
    bool had_call = false;
    std::string text;    // Began like a call, but was none.
    std::string unread;  // Follows that, and may hold the start of a marker.
  };

  // The format outlives it.
  explicit CallParser(const ReplyFormat& format) : format_(format) {}

  // `marker` is empty if the model left it out.
  void StartBlock(std::string_view marker);
  // Starts a block within its one call, whose name the caller has read. The arguments are JSON.
  void StartArguments(std::string name, Reply& reply);
  // Adds calls and their pieces to `reply`. Returns whether the block goes on.
  bool Put(char byte, Reply& reply);
  // Once Put has returned false, or the reply has ended.
  Rest EndBlock();

 private:
  enum class State : uint8_t { kBetweenCalls, kObject, kName, kArguments };

  bool PutBetweenCalls(char byte);
  // Each is done at the end of the call, and appends to its arguments.
  Scan PutCall(char byte, std::string& arguments);
  Scan PutObject(char byte, std::string& arguments);
  Scan PutName(char byte, std::string& arguments);
  Scan PutJsonArguments(char byte, std::string& arguments);
  Scan PutGemmaArguments(char byte, std::string& arguments);

  void Name(std::string name);
  void CopyJson(char byte, std::string& arguments) const;
  bool IsValid(std::string_view json) const;

  const ReplyFormat& format_;
  int begun_ = 0;

  State state_ = State::kBetweenCalls;
  bool had_call_ = false;
  std::string text_;   // Since the block's start, or the end of its last call.
  size_t unread_ = 0;  // Bytes at the end of that.

  // Of the present call.
  std::string part_;  // The tag, name or JSON being read.
  ToolCall call_;
  JsonScanner json_;
  bool seen_object_ = false;  // Among the members of a call that is an object.
  bool in_arguments_ = false;
  std::optional<XmlArguments> xml_;
  GemmaArguments gemma_;
};

}  // namespace longleaf
