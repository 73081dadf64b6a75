#include "base/file.h"

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace longleaf {
namespace {

absl::StatusOr<std::string> ReadBytes(int fd, const std::string& name, size_t max_bytes) {
  const auto failure = [&] { return absl::ErrnoToStatus(errno, "cannot read " + name); };
  if (fd < 0) return failure();
  const absl::Cleanup closer = [fd] { close(fd); };

  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t count = read(fd, buffer.data(), buffer.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return failure();
    bytes.append(buffer.data(), count);
    if (bytes.size() > max_bytes) {
      return InvalidArgument(name, " is over the limit of ", max_bytes, " bytes");
    }
  }
  return bytes;
}

absl::StatusOr<std::string> Decode(std::string bytes, const std::string& name) {
  const bool wide = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  const char* encoding = wide ? "UTF-16" : "UTF-8";
  std::string text(wide ? bytes.size() / 2 * 3 : bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  if (const iconv_t converter = iconv_open("UTF-8", encoding);
      reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  const size_t converted = text.size() - out_left;
  const size_t valid = std::min(converted, text.find('\0'));
  text = absl::StrReplaceAll(absl::StripPrefix({text.data(), valid}, "\uFEFF"),
                             {{"\r\n", "\n"}, {"\r", "\n"}});
  if (in_left == 0 && valid == converted) return text;
  return InvalidArgument(name, ": line ", 1 + std::ranges::count(text, '\n'), " is not ", encoding,
                         " text; save it as UTF-8");
}

}  // namespace

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path, size_t max_bytes) {
  const bool piped = path == "-";
  const std::string name = piped ? "standard input" : path.string();
  // Not through /dev/stdin, which cannot be opened when it is a socket.
  const int fd = piped ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  ASSIGN_OR_RETURN(std::string bytes, ReadBytes(fd, name, max_bytes));
  return Decode(std::move(bytes), name);
}

}  // namespace longleaf
