// What a template may cost, and how its parts fail.
#pragma once

#include <cstddef>
#include <string>

#include "base/status.h"

namespace longleaf::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr size_t kMaxTextBytes = size_t{64} << 20;  // Of the output, and of any string.
inline constexpr size_t kMaxSteps = 20'000'000;
inline constexpr size_t kBytesPerStep = 32;
inline constexpr int kMaxRange = 100'000;        // As in Jinja's sandbox.
inline constexpr int kMaxSyntaxDepth = 100;      // Blocks and brackets inside one another.
inline constexpr int kMaxEvaluationDepth = 500;  // Also counts chained operators and macro calls.
inline constexpr int kMaxValueDepth = 128;

// Almost every operation on a dynamic value can fail, so this folder unwinds with an exception,
// which Template turns into a status. None leaves the folder.
struct Error {
  std::string message;
  int line = 0;  // Filled in on the way out, if the thrower does not know it.
};

template <class... Pieces>
[[noreturn]] void Fail(const Pieces&... pieces) {
  throw Error{Cat(pieces...)};
}

template <class... Pieces>
[[noreturn]] void FailAt(int line, const Pieces&... pieces) {
  throw Error{Cat(pieces...), line};
}

// Meters the work of its thread while it lives, which bounds both time and memory. A step is one
// node evaluated, one item made or visited, or kBytesPerStep of text made or searched.
class Budget {
 public:
  explicit Budget(size_t steps) : limit_(steps) { current_ = this; }
  ~Budget() { current_ = nullptr; }
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  static void Spend(size_t steps = 1) {
    if (current_ != nullptr && (current_->spent_ += steps) > current_->limit_) {
      Fail("rendering takes more than ", current_->limit_, " steps; shorten the conversation");
    }
  }
  static void SpendOnText(size_t bytes) { Spend(1 + bytes / kBytesPerStep); }

 private:
  static inline thread_local Budget* current_ = nullptr;
  size_t limit_;
  size_t spent_ = 0;
};

inline void CheckTextSize(size_t bytes) {
  if (bytes > kMaxTextBytes) {
    Fail("the text grows past ", kMaxTextBytes >> 20, " MiB; shorten the conversation");
  }
}

// Appends within the limits.
inline void Append(std::string& out, std::string_view text) {
  CheckTextSize(out.size() + text.size());
  Budget::SpendOnText(text.size());
  out += text;
}

// Counts one level of recursion while it lives.
class Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    if (++depth_ > limit) Fail("nested more than ", limit, " levels deep");
  }
  ~Nesting() { --depth_; }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;

 private:
  int& depth_;
};

}  // namespace longleaf::jinja
