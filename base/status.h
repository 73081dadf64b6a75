// Early returns for absl::Status, and errors built from pieces of text.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                                                     \
  do {                                                                                  \
    if (absl::Status early_error = (expression); !early_error.ok()) return early_error; \
  } while (false)

#define LONGLEAF_JOIN_(a, b) a##b
#define LONGLEAF_JOIN(a, b) LONGLEAF_JOIN_(a, b)
#define LONGLEAF_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return std::move(result).status();        \
  target = *std::move(result)
#define ASSIGN_OR_RETURN(target, expression) \
  LONGLEAF_ASSIGN_OR_RETURN(LONGLEAF_JOIN(result_, __LINE__), target, expression)

namespace longleaf {

// Debian builds Abseil with a string_view of its own; these convert to and from the standard one.
inline absl::string_view AbslView(std::string_view text) { return {text.data(), text.size()}; }
inline std::string_view StdView(absl::string_view text) { return {text.data(), text.size()}; }

namespace internal {
template <class T>
const T& Piece(const T& piece) {
  return piece;
}
inline absl::string_view Piece(std::string_view piece) { return AbslView(piece); }
}  // namespace internal

// absl::StrCat that also takes std::string_view.
template <class... Pieces>
std::string Cat(const Pieces&... pieces) {
  return absl::StrCat(internal::Piece(pieces)...);
}

template <class... Pieces>
absl::Status InvalidArgument(const Pieces&... pieces) {
  return absl::InvalidArgumentError(Cat(pieces...));
}

// Puts `context` in front of an error's message and keeps its code.
inline absl::Status Annotate(const absl::Status& status, std::string_view context) {
  return status.ok() ? status : absl::Status(status.code(), Cat(context, ": ", status.message()));
}

}  // namespace longleaf
