// Chains that begin near the edges of the CUDA kernels' tiles and splits.
#pragma once

#include <string>
#include <vector>

#include "tests/kernels/kv_rig.h"

namespace longleaf {

struct AttentionCase {
  std::string name;
  AttentionModel model;
  int context = 0;  // Tokens before the rows that are judged.
  int rows = 0;
  std::vector<Token> tokens;

  // The rows' results in steps of at most `chunk`. Unless `spread`, the store allows for so many
  // heads that a GPU sees no need to share a long chain's splits out.
  std::vector<Attended> Run(Bench& bench, DType type, int chunk, bool spread) const;
};

// Sinks, unsealed rests and moved far keys that take several tiles, pages of odd sizes, and logits
// that climb by less and by more than the lazy maximum allows.
std::vector<AttentionCase> EdgeCases(std::mt19937& random);

AttentionCase RandomCase(std::mt19937& random);

// Compares Hopper's kernels with the portable ones, on a back end that may have the former.
class KernelSetsTest : public BackendTest {
 protected:
  void SetUp() override;
  void ExpectEqualBits(const AttentionCase& test);

  std::unique_ptr<Bench> hopper_;
  std::unique_ptr<Bench> portable_;
};

}  // namespace longleaf
