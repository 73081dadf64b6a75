#pragma once

#include <array>
#include <cstdint>

namespace longleaf {

// Learns how a step's time grows with its rows. It compares consecutive steps of the same
// sequences, so the length of their contexts cancels out.
class StepCosts {
 public:
  // Until it has seen otherwise, a step of `doubling_rows` more rows takes twice as long.
  explicit StepCosts(double doubling_rows);

  // Relative to a step of one row.
  double Cost(int rows) const;
  // Of a step with `rows`, in the circumstances of the latest ones; 0 before the first.
  double Seconds(int rows) const { return unit_seconds_ * Cost(rows); }

  // `batch` names the step's set of sequences.
  void Observe(uint64_t batch, int rows, double seconds);

 private:
  static constexpr std::array kKnots = {1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256};
  using Intervals = std::array<double, kKnots.size() - 1>;

  // How much of each interval lies below `rows`, from 0 to 1.
  static Intervals Coverage(int rows);

  Intervals prior_;
  Intervals growth_;  // Of the cost's logarithm, over each interval.
  double unit_seconds_ = 0;
  uint64_t last_batch_ = 0;
  int last_rows_ = 0;
  double last_seconds_ = 0;
};

}  // namespace longleaf
