#include "coordinator/text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace longleaf {

StopMatcher::Stop::Stop(std::string stop) : text(std::move(stop)), border(text.size() + 1) {
  for (size_t i = 1; i < text.size(); ++i) border[i + 1] = Next(border[i], text[i]);
}

size_t StopMatcher::Stop::Next(size_t state, char byte) const {
  while (state > 0 && text[state] != byte) state = border[state];
  return state < text.size() && text[state] == byte ? state + 1 : 0;
}

StopMatcher::StopMatcher(std::span<const std::string> stops) : stops_(stops.begin(), stops.end()) {}

std::string StopMatcher::Add(std::string_view text) {
  if (match_) return "";
  for (const char byte : text) {
    held_ += byte;
    size_t longest = 0;
    for (size_t i = 0; i < stops_.size(); ++i) {
      Stop& stop = stops_[i];
      stop.matched = stop.Next(stop.matched, byte);
      if (stop.matched == stop.text.size() && stop.matched > longest) {
        longest = stop.matched;
        match_ = i;
      }
    }
    if (match_) {
      held_.resize(held_.size() - longest);
      return Finish();
    }
  }
  size_t open = 0;
  for (const Stop& stop : stops_) open = std::max(open, stop.matched);
  std::string released = held_.substr(0, held_.size() - open);
  held_.erase(0, released.size());
  return released;
}

bool StopMatcher::WouldMatch(std::string_view text) const {
  return std::ranges::any_of(stops_, [&](const Stop& stop) {
    size_t state = stop.matched;
    return !stop.text.empty() && std::ranges::any_of(text, [&](char byte) {
      state = stop.Next(state, byte);
      return state == stop.text.size();
    });
  });
}

std::string StopMatcher::Finish() {
  for (Stop& stop : stops_) stop.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace longleaf
