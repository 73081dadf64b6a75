#include "coordinator/text/text_steps.h"

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace longleaf {
namespace {

// GPT-2's alphabet: visible Latin-1 bytes stand for themselves, and the rest count up from U+0100.
struct ByteAlphabet {
  constexpr ByteAlphabet() {
    byte_of.fill(-1);
    int spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
      letter_of[byte] = visible ? byte : spare++;
      byte_of[letter_of[byte]] = byte;
    }
  }

  std::array<char32_t, 256> letter_of{};
  std::array<int, 324> byte_of{};
};

constexpr ByteAlphabet kAlphabet;

std::string SpellBytes(std::string_view bytes) {
  std::string out;
  for (const char byte : bytes) {
    const char32_t letter = kAlphabet.letter_of[static_cast<uint8_t>(byte)];
    if (letter < 0x80) {
      out += byte;
    } else {
      unicode::Append(letter, out);
    }
  }
  return out;
}

std::optional<std::string> UnspellBytes(std::string_view token) {
  std::string out;
  for (; !token.empty(); token.remove_prefix(unicode::FirstChar(token).size())) {
    const char32_t letter = unicode::CodePoint(unicode::FirstChar(token));
    if (letter >= kAlphabet.byte_of.size() || kAlphabet.byte_of[letter] < 0) return std::nullopt;
    out += static_cast<char>(kAlphabet.byte_of[letter]);
  }
  return out;
}

std::optional<char> FallbackByte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

std::string Replace(std::string_view text, std::string_view from, std::string_view to) {
  return absl::StrReplaceAll(AbslView(text), {{AbslView(from), AbslView(to)}});
}

struct NormalizeStep {
  std::string operator()(unicode::NormalForm form) const { return unicode::Normalize(text, form); }
  std::string operator()(const Replacement& step) const {
    return Replace(text, step.from, step.to);
  }
  std::string operator()(const Normalizer::Prepend& step) const {
    return text.empty() ? "" : Cat(step.text, text);
  }

  std::string_view text;
};

// Applies one step to `text`, and hands each piece straight to the next step, so that a long
// prompt's pieces are never all in memory.
struct PreTokenizeStep {
  absl::Status Forward(std::string_view piece, bool piece_at_start) const {
    if (piece.empty()) return absl::OkStatus();
    if (rest.empty()) {
      sink(piece);
      return absl::OkStatus();
    }
    return std::visit(PreTokenizeStep{piece, piece_at_start, rest.subspan(1), sink}, rest[0]);
  }

  absl::Status operator()(const PreTokenizer::Split& step) const {
    const auto forward = [&](size_t begin, size_t end) {
      return Forward(text.substr(begin, end - begin), at_start && begin == 0);
    };
    for (size_t at = 0; at < text.size();) {
      ASSIGN_OR_RETURN(const Pattern::Match match, step.pattern.Find(text, at));
      const size_t cut = step.match_ends_gap ? match.end : match.begin;
      if (step.keep_gaps) RETURN_IF_ERROR(forward(at, cut));
      if (step.keep_matches) RETURN_IF_ERROR(forward(cut, match.end));
      at = match.end;
    }
    return absl::OkStatus();
  }

  absl::Status operator()(PreTokenizer::PrefixSpace /*step*/) const {
    return Forward(Cat(text.starts_with(' ') ? "" : " ", text), at_start);
  }

  absl::Status operator()(PreTokenizer::ByteLevel /*step*/) const {
    return Forward(SpellBytes(text), at_start);
  }

  absl::Status operator()(PreTokenizer::Metaspace step) const {
    using enum PreTokenizer::Metaspace::Prefix;
    std::string spelled = Replace(text, " ", kMetaspace);
    const bool prefix = step.prefix == kAlways || (step.prefix == kFirst && at_start);
    if (prefix && !spelled.starts_with(kMetaspace)) spelled.insert(0, kMetaspace);
    return Forward(spelled, at_start);
  }

  std::string_view text;
  bool at_start;
  std::span<const decltype(PreTokenizer::steps)::value_type> rest;
  PreTokenizer::WordSink sink;
};

}  // namespace

std::string Normalizer::Apply(std::string_view text) const {
  std::string out(text);
  for (const auto& step : steps) out = std::visit(NormalizeStep{out}, step);
  return out;
}

absl::Status PreTokenizer::ForEachWord(std::string_view text, bool at_start, WordSink sink) const {
  return PreTokenizeStep{.rest = steps, .sink = sink}.Forward(text, at_start);
}

std::string TokenDecoder::Bytes(std::string_view token, bool added) const {
  std::string text(token);
  for (const Replacement& step : replacements) text = Replace(text, step.from, step.to);
  if (byte_level && !added) return UnspellBytes(text).value_or(text);
  if (const std::optional<char> byte = FallbackByte(text); byte_fallback && byte) return {*byte};
  return text;
}

std::string FallbackToken(unsigned char byte) { return absl::StrFormat("<0x%02X>", byte); }

}  // namespace longleaf
