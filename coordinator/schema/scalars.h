// Schemas for strings and numbers. Each function takes its type's keywords.
#pragma once

#include "coordinator/schema/keywords.h"

namespace longleaf {

Json StringSchema(Keywords& keywords);
Json IntegerSchema(Keywords& keywords);
Json NumberSchema(Keywords& keywords);

}  // namespace longleaf
