// What the engine is asked, and what it answers. Tokens only: text is the coordinator's business.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/attention_rule.h"
#include "worker/engine/stats.h"
#include "worker/grammar/compiler.h"

namespace longleaf {

struct LogitBias {
  int32_t token = 0;
  float bias = 0;
};

struct Sampling {
  float temperature = 0;
  int top_k = 0;  // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  // Over the prompt and the output.
  float presence_penalty = 0;    // These two, over the output.
  float frequency_penalty = 0;
  std::vector<LogitBias> logit_bias;
  uint64_t seed = 0;
  int choice = 0;  // Which of a request's `n` answers; each has its own noise.
};

// How a client wants its tokens read.
struct AttentionChoice {
  std::optional<AttentionMode> mode;  // Or else the default.
  // For skimming: the tokens of a chat's system message, and those from its last message on.
  int opening = 0;
  int question = 0;
};

struct Request {
  std::vector<int32_t> tokens;
  // How many of `tokens`, at the end, are output that another group already delivered. They count
  // as output for penalties and for both limits below, and are not delivered again.
  int resumed = 0;
  int max_tokens = 0;                // 0 only reads the prompt. The context's end also stops it.
  int min_tokens = 0;                // Stop tokens are not drawn before this many.
  std::vector<int32_t> stop_tokens;  // Delivered, as the last token.
  Sampling sampling;
  std::shared_ptr<const Grammar> grammar;  // What the output must match; it needs a stop token.
  std::optional<int> logprobs;      // Asks for log-probabilities, with this many alternatives.
  bool score_prompt = false;        // Also for the prompt, which then cannot hit the prefix cache.
  std::string cache_salt;           // Requests share pages only under equal salts.
  bool keep = false;                // A stored context: its pages are the last to be evicted.
  std::string tenant;               // Tenants share places, rows and the queue evenly.
  int priority = 0;                 // Lower goes first, among the tenant's own requests,
  bool priority_is_global = false;  // or with this among everyone's.
  absl::Time deadline = absl::InfiniteFuture();
  AttentionChoice attention;
};

struct Alternative {
  int32_t token = 0;
  float logprob = 0;

  bool operator==(const Alternative&) const = default;
};

struct Token {
  int32_t id = 0;
  float logprob = 0;  // If asked for; before penalties and temperature.
  std::vector<Alternative> alternatives;

  bool operator==(const Token&) const = default;
};

enum class Finish : uint8_t { kNotYet, kStop, kLength, kError };

// Totals so far.
struct Usage {
  int cached_tokens = 0;
  int drafts = 0;  // Steps that verified one.
  int draft_tokens = 0;
  int accepted_tokens = 0;
  double queue_seconds = 0;
};

struct Update {
  int prompt_done = 0;               // Tokens of the request that have been read so far.
  std::vector<Token> prompt_scores;  // The next ones, starting from the prompt's second token.
  std::vector<Token> tokens;
  Usage usage;
  Finish finish = Finish::kNotYet;
  absl::Status error;  // With kError.
};

// Called on the engine's thread, so it must be quick; it may call the engine. The last call, and
// only that one, has a `finish`.
using Listener = std::function<void(Update)>;

using RequestId = uint64_t;

// INVALID_ARGUMENT, naming the fault, for a request that is malformed or could never fit.
absl::Status CheckRequest(const Request& request, const EngineInfo& info);

}  // namespace longleaf
