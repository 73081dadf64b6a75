// Runs a parsed template.
#pragma once

#include <string>

#include "coordinator/text/jinja/syntax.h"

namespace longleaf::jinja {

// Reads `program` only, so threads may share it. Throws Error, with its line.
std::string Evaluate(const Block& program, Variables variables);

}  // namespace longleaf::jinja
