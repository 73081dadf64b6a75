#pragma once

namespace longleaf {

struct ChatOptions {
  // Special tokens that are typed in a chat count as such, rather than as text.
  bool trust_message_tokens = false;
};

}  // namespace longleaf
