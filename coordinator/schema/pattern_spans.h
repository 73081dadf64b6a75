// Looks into patterns as TranslateRegex and TranslatePattern give them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace longleaf {

// Whether a match may have this punctuation mark.
bool MayHave(std::string_view pattern, char mark);

// Takes "<" out of its ranges. It stays where it stands alone.
std::string WithoutTagStart(std::string_view pattern);

// About how many copies its counted repeats make. It stops counting above `most`.
int64_t Repeats(std::string_view pattern, int64_t most);

}  // namespace longleaf
