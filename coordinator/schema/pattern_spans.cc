#include "coordinator/schema/pattern_spans.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace longleaf {
namespace {

// One character, a range of them, or one of the pattern's own signs, which have no code.
struct Span {
  std::string_view text;
  uint32_t first = 0;
  uint32_t last = 0;

  bool Has(uint32_t code) const { return first <= code && code <= last; }
};

uint32_t TakeCode(std::string_view& pattern) {
  uint32_t code = absl::ascii_isalnum(pattern.front()) ? pattern.front() : 0;
  size_t size = 1;
  if (pattern.starts_with("\\u")) {
    const bool braced = pattern[2] == '{';
    size = braced ? pattern.find('}') + 1 : 6;
    std::from_chars(pattern.data() + (braced ? 3 : 2), pattern.data() + size, code, 16);
  }
  pattern.remove_prefix(size);
  return code;
}

std::vector<Span> Spans(std::string_view pattern) {
  std::vector<Span> spans;
  while (!pattern.empty()) {
    const char* start = pattern.data();
    const uint32_t first = TakeCode(pattern);
    uint32_t last = first;
    if (pattern.starts_with('-')) {
      pattern.remove_prefix(1);
      last = TakeCode(pattern);
    }
    spans.push_back({{start, pattern.data()}, first, last});
  }
  return spans;
}

}  // namespace

bool MayHave(std::string_view pattern, char mark) {
  return std::ranges::any_of(Spans(pattern), [mark](const Span& span) { return span.Has(mark); });
}

std::string WithoutTagStart(std::string_view pattern) {
  std::string narrowed;
  for (const Span& span : Spans(pattern)) {
    if (!span.Has('<') || span.first == span.last) {
      narrowed += span.text;
      continue;
    }
    const size_t dash = span.text.find('-');
    if (span.first < '<') narrowed += Cat(span.text.substr(0, dash), "-\\u003b");
    if (span.last > '<') narrowed += Cat("\\u003d", span.text.substr(dash));
  }
  return narrowed;
}

int64_t Repeats(std::string_view pattern, int64_t most) {
  int64_t total = 0;
  for (size_t at = 1; at < pattern.size() && total <= most; ++at) {
    if (pattern[at] != '{' || pattern.substr(0, at).ends_with("\\u")) continue;
    const size_t comma = pattern.find(',', at);
    const size_t digits = (pattern[comma + 1] == '}' ? at : comma) + 1;
    int64_t times = 0;
    std::from_chars(pattern.data() + digits, pattern.data() + pattern.size(), times);
    total += pattern[at - 1] == ')' ? (total + 1) * times : times;
  }
  return total;
}

}  // namespace longleaf
