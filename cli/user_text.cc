#include "cli/user_text.h"

#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/status.h"

namespace longleaf::cli {
namespace {

size_t ValidUtf8Bytes(std::string_view text) {
  size_t valid = 0;
  for (utf8proc_int32_t character = 0; valid < text.size();) {
    const utf8proc_ssize_t length =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data() + valid),
                         static_cast<utf8proc_ssize_t>(text.size() - valid), &character);
    if (length < 0) break;
    valid += length;
  }
  return valid;
}

absl::StatusOr<std::string> FromUtf16(std::string bytes) {
  std::string text(bytes.size() / 2 * 3, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  const iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left > 0) return InvalidArgument("cannot be read as UTF-16; save it as UTF-8");
  text.resize(text.size() - out_left);
  return text;
}

// Not through /dev/stdin, which cannot be opened when it is a socket.
absl::StatusOr<std::string> ReadStandardInput(size_t max_bytes) {
  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (const size_t size = std::fread(buffer.data(), 1, buffer.size(), stdin)) {
    bytes.append(buffer.data(), size);
    if (bytes.size() > max_bytes) {
      return InvalidArgument("standard input is longer than ", max_bytes, " bytes");
    }
  }
  return std::string(absl::StripPrefix(bytes, "\uFEFF"));
}

absl::StatusOr<std::string> Decode(std::string text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    ASSIGN_OR_RETURN(text, FromUtf16(std::move(text)));
  }
  text = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  const size_t valid = std::min(ValidUtf8Bytes(text), text.find('\0'));
  if (valid == text.size()) return text;
  const auto line = 1 + std::ranges::count(std::string_view(text).substr(0, valid), '\n');
  return InvalidArgument("line ", line, " is not UTF-8 text; save it as UTF-8");
}

}  // namespace

absl::StatusOr<std::string> ReadUserText(const std::filesystem::path& path, size_t max_bytes) {
  const bool piped = path == "-";
  ASSIGN_OR_RETURN(std::string bytes,
                   piped ? ReadStandardInput(max_bytes) : ReadTextFile(path, max_bytes));
  absl::StatusOr<std::string> text = Decode(std::move(bytes));
  if (!text.ok()) return Annotate(text.status(), piped ? "standard input" : path.string());
  return text;
}

bool IsUtf8(std::string_view text) { return ValidUtf8Bytes(text) == text.size(); }

}  // namespace longleaf::cli
