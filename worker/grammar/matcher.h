#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "kernels/sampling.h"
#include "worker/grammar/compiler.h"

namespace longleaf {

// Follows one sequence's output through its grammar. A `path` is the tokens that a draft puts after
// that output; calls are cheapest when each path shares most of the last one.
//
// Stop tokens are never text. They are allowed after a complete match, though before `min_tokens`
// only if nothing else is.
class Matcher {
 public:
  using Path = std::span<const int32_t>;

  struct Suggestion {
    int32_t token = 0;
    bool forced = false;  // Otherwise it rests on a guess about white space.
  };

  Matcher(const Grammar& grammar, std::span<const int32_t> stop_tokens, int min_tokens);
  ~Matcher();

  // Adds a token to the output. After an error, the sequence cannot go on.
  absl::Status Accept(int32_t token);

  // Appends the mask for the token after `path`, and returns its first word. Returns -1 if the
  // path is not allowed, since nothing that is drawn there will be used.
  int WriteMask(Path path, std::vector<MaskWord>& masks);

  // For drafters.

  // Whether the grammar is cheap enough to follow along paths that may be rejected.
  bool quick() const;
  bool Allows(Path path, int32_t token);
  // The longest token of the text that must come next, if there is such a text.
  std::optional<Suggestion> Suggest(Path path);

 private:
  // Runs `work` at the end of `path`, if that is allowed, and charges the time.
  bool At(Path path, absl::FunctionRef<void()> work);
  bool Seek(Path path);
  bool Stops(int32_t token) const;
  std::optional<int32_t> LongestToken(char last);
  std::optional<char> NextByte(char last);
  bool AllowsByte(char byte);

  struct Parts;
  const std::unique_ptr<Parts> parts_;
  const std::vector<int32_t> stop_tokens_;
  const int min_tokens_;
  int outputs_ = 0;
  int32_t last_output_ = -1;
  std::vector<int32_t> path_;  // What xgrammar has been given after the output.

  absl::Status status_;
  absl::Duration allowance_;
  absl::Duration usual_time_;
};

}  // namespace longleaf
