#pragma once

#include <memory>

#include "worker/draft/drafter.h"

namespace longleaf {

// Guesses that a sequence will repeat itself (arXiv 2411.04975). It reads only the sequence's own
// tokens: drafting from another client's text would leak it through the timing. Under a grammar it
// leaves out what is not allowed, and adds what the grammar suggests.
std::unique_ptr<Drafter> CreateSuffixDrafter();

}  // namespace longleaf
