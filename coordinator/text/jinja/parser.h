// Turns a template's source into statements.
#pragma once

#include <string_view>

#include "coordinator/text/jinja/syntax.h"

namespace longleaf::jinja {

// Throws Error, with its line.
Block Parse(std::string_view source);

}  // namespace longleaf::jinja
