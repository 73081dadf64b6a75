#pragma once

#include <barrier>
#include <string>
#include <vector>

#include "kernels/collective.h"

namespace longleaf {

// Stands in for the control plane, between ranks that are threads.
class Meeting {
 public:
  explicit Meeting(int size) : board_(size), barrier_(size) {}

  void Wait() { barrier_.arrive_and_wait(); }

  GroupOptions Options(int rank, absl::Duration timeout = absl::Seconds(60)) {
    const auto exchange = [this, rank](std::string message) {
      board_[rank] = std::move(message);
      Wait();
      std::vector<std::string> all = board_;
      Wait();
      return all;
    };
    return {.rank = rank,
            .size = static_cast<int>(board_.size()),
            .exchange = exchange,
            .timeout = timeout};
  }

 private:
  std::vector<std::string> board_;
  std::barrier<> barrier_;
};

}  // namespace longleaf
