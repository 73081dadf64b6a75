#pragma once

#include <algorithm>
#include <climits>

namespace longleaf {

// The most rows that prompts get in a step.
struct PromptRows {
  int shared = INT_MAX;  // While other sequences decode.
  int alone = 0;         // While only long prompts run, if that is more than the usual.
};

// Bounds the steps of prompts in time, by how fast the last one was read.
class StepPace {
 public:
  StepPace(int usual_rows, int most_rows, bool on_gpu)
      : usual_rows_(usual_rows),
        most_rows_(most_rows),
        alone_seconds_(on_gpu ? kGpuAloneSeconds : kCpuAloneSeconds) {}

  // Of a step with part of a prompt in it. A very short one says little about a long one.
  void Observe(int rows, double seconds) {
    if (rows >= least_rows() && seconds > 0) rows_per_second_ = rows / seconds;
  }

  PromptRows rows() const {
    if (rows_per_second_ == 0) return {};
    const auto within = [&](double seconds, int least, int most) {
      return static_cast<int>(std::clamp<double>(rows_per_second_ * seconds, least, most));
    };
    return {within(kSharedSeconds, least_rows(), usual_rows_),
            within(alone_seconds_, usual_rows_, most_rows_)};
  }

 private:
  static constexpr double kSharedSeconds = 0.5;
  // A newcomer waits this long. Only a GPU has a bus that long steps spare.
  static constexpr double kGpuAloneSeconds = 5;
  static constexpr double kCpuAloneSeconds = 1;

  // With fewer, a step's fixed costs would leave a prompt almost no progress.
  int least_rows() const { return std::max(1, usual_rows_ / 8); }

  int usual_rows_;
  int most_rows_;
  double alone_seconds_;
  double rows_per_second_ = 0;
};

}  // namespace longleaf
