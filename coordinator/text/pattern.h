#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace longleaf {

// A regular expression from a tokenizer.json, compiled to machine code. Any thread may call.
class Pattern {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  static absl::StatusOr<Pattern> Compile(std::string_view regex);
  static absl::StatusOr<Pattern> Literal(std::string_view text);

  // The first match at or after `from` that is not empty, or else an empty one at the text's end.
  // `text` must be valid UTF-8. Fails where the pattern backtracks without bound.
  absl::StatusOr<Match> Find(std::string_view text, size_t from) const;

 private:
  static absl::StatusOr<Pattern> Compile(std::string_view source, unsigned options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace longleaf
