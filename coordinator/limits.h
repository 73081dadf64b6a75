// What one request may bring. docs/grpc.md lists the same figures.
#pragma once

#include <cstddef>

namespace longleaf {

inline constexpr int kMaxRequestBytes = 64 << 20;
inline constexpr size_t kMaxWholeAnswerBytes = size_t{120} << 20;
inline constexpr size_t kMaxSequenceTokens = size_t{16} << 20;  // Also for n times a prompt.
inline constexpr size_t kMaxPieces = size_t{1} << 20;  // Tokens, where each is given as text.
// Strings, messages and other fields in a gRPC request; lists of numbers are counted apart.
inline constexpr int kMaxRequestFields = 1 << 18;
inline constexpr int kMaxChoices = 128;
inline constexpr int kMaxAlternatives = 20;
inline constexpr int kMaxStops = 64;
inline constexpr size_t kMaxStopBytes = 1024;
inline constexpr int kMaxStopTokens = 256;
inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxMessages = 16384;
inline constexpr int kMaxTools = 1024;
inline constexpr size_t kMaxNameBytes = 256;  // Of a context or a cache salt.

}  // namespace longleaf
