// One launch of a kernel.
#pragma once

#include <functional>

#include "kernels/cuda/launch_shape.h"
#include "tests/emulator/scheduler.h"

namespace longleaf::emulator {

Task GridTask(const LaunchShape& shape, const std::function<void()>& thread);

}  // namespace longleaf::emulator
