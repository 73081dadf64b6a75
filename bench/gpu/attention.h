#pragma once

#include <ostream>

#include "bench/gpu/rig.h"

namespace longleaf {

// Times the KV store's kernels for one layer. Each dense case also goes to `cases`, as a line for
// torch_attention.py: sequences, rows, keys, KV heads, group, head size, copies and seconds.
void TimeAttention(const Setup& setup, Report& report, std::ostream& cases);

}  // namespace longleaf
