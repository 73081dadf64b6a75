#include "coordinator/text/jinja/print.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "coordinator/text/jinja/limits.h"
#include "coordinator/text/jinja/strings.h"

namespace longleaf::jinja {
namespace {

std::string FloatText(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  char buffer[32];
  std::string text(buffer, std::to_chars(buffer, std::end(buffer), number, format).ptr);
  if (fixed && text.find('.') == std::string::npos) text += ".0";
  return text;
}

std::string HexEscape(int32_t code, bool shortest) {
  if (code > 0xFFFF) return Cat("\\U", absl::Hex(code, absl::kZeroPad8));
  if (code > 0xFF || !shortest) return Cat("\\u", absl::Hex(code, absl::kZeroPad4));
  return Cat("\\x", absl::Hex(code, absl::kZeroPad2));
}

// Quotes `text`, passing to `escape` what neither language has a letter for.
template <class Escape>
void Quote(std::string& out, std::string_view text, char quote, Escape escape) {
  const size_t start = out.size();
  out += quote;
  while (!text.empty()) {
    const Character c = TakeCharacter(text);
    if (c.code == quote || c.code == '\\') {
      (out += '\\') += c.bytes;
    } else if (c.code == '\n' || c.code == '\r' || c.code == '\t') {
      out += c.code == '\n' ? "\\n" : c.code == '\r' ? "\\r" : "\\t";
    } else if (c.code >= ' ' && c.code < 0x7F) {
      out += c.bytes[0];
    } else {
      out += escape(c);
    }
    CheckTextSize(out.size());
  }
  out += quote;
  Budget::SpendOnText(out.size() - start);
}

void Repr(std::string& out, const Value& value) {
  if (value.is(Kind::kUndefined)) return Append(out, "Undefined");
  if (!value.is_string()) return Print(out, value);
  const std::string& text = value.text();
  const bool double_quotes = text.find('\'') != text.npos && text.find('"') == text.npos;
  Quote(out, text, double_quotes ? '"' : '\'', [](Character c) {
    return IsPrintable(c.code) ? std::string(c.bytes) : HexEscape(c.code, /*shortest=*/true);
  });
}

void PrintCollection(std::string& out, const Value& value, char open, char close) {
  out += open;
  for (size_t i = 0; i < value.items().size(); ++i) {
    if (i > 0) Append(out, ", ");
    Repr(out, value.items()[i]);
    if (!value.is(Kind::kDict)) continue;
    out += ": ";
    Repr(out, value.values()[i]);
  }
  if (value.is(Kind::kTuple) && value.items().size() == 1) out += ',';
  Append(out, {&close, 1});
}

class JsonWriter {
 public:
  JsonWriter(std::string& out, const JsonStyle& style) : out_(out), style_(style) {}

  void Write(const Value& value, int depth) {
    if (value.is_string()) return WriteString(value.text());
    if (value.is_list()) return WriteMembers(value.items(), /*keyed=*/false, depth);
    if (!value.is(Kind::kDict)) return Append(out_, Scalar(value));
    Values entries = Entries(value);
    if (style_.sort_keys) std::ranges::stable_sort(entries, Less);
    WriteMembers(entries, /*keyed=*/true, depth);
  }

 private:
  static std::string Scalar(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return IsTrue(value) ? "true" : "false";
    if (value.is(Kind::kHugeInt)) return value.label();
    if (!value.is_number()) value.Mismatch("something that JSON can hold");
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
    return ToString(value);
  }

  void WriteString(std::string_view text) {
    Quote(out_, text, '"', [this](Character c) -> std::string {
      if (c.code == '\b') return "\\b";
      if (c.code == '\f') return "\\f";
      if (c.code >= ' ' && !style_.ensure_ascii) return std::string(c.bytes);
      if (c.code <= 0xFFFF) return HexEscape(c.code, /*shortest=*/false);
      return HexEscape(0xD800 + ((c.code - 0x10000) >> 10), /*shortest=*/false) +
             HexEscape(0xDC00 + (c.code & 0x3FF), /*shortest=*/false);
    });
  }

  void WriteMembers(const Values& members, bool keyed, int depth) {
    Append(out_, keyed ? "{" : "[");
    for (const Value& member : members) {
      if (&member != members.data()) Append(out_, style_.item_separator);
      BreakLine(depth + 1);
      if (keyed) {
        const Value& key = member.items()[0];
        WriteString(key.is_string() ? key.text() : Scalar(key));
        Append(out_, style_.key_separator);
      }
      Write(keyed ? member.items()[1] : member, depth + 1);
    }
    if (!members.empty()) BreakLine(depth);
    out_ += keyed ? '}' : ']';
  }

  void BreakLine(int depth) {
    if (!style_.indent) return;
    out_ += '\n';
    for (int i = 0; i < depth; ++i) Append(out_, *style_.indent);
  }

  std::string& out_;
  const JsonStyle& style_;
};

}  // namespace

void Print(std::string& out, const Value& value) {
  switch (value.kind()) {
    case Kind::kUndefined:
      return;
    case Kind::kNone:
      return Append(out, "None");
    case Kind::kBool:
      return Append(out, IsTrue(value) ? "True" : "False");
    case Kind::kInt:
      return Append(out, std::to_string(value.integer()));
    case Kind::kFloat:
      return Append(out, FloatText(value.number()));
    case Kind::kHugeInt:
    case Kind::kString:
    case Kind::kMarkup:
      return Append(out, value.label());
    case Kind::kList:
      return PrintCollection(out, value, '[', ']');
    case Kind::kTuple:
      return PrintCollection(out, value, '(', ')');
    case Kind::kDict:
      return PrintCollection(out, value, '{', '}');
    default:
      Fail("cannot print ", value.type_name());
  }
}

std::string ToString(const Value& value) {
  std::string out;
  Print(out, value);
  return out;
}

std::string ToJson(const Value& value, const JsonStyle& style) {
  std::string out;
  JsonWriter(out, style).Write(value, 0);
  return out;
}

}  // namespace longleaf::jinja
