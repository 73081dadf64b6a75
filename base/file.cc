#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"

namespace longleaf {

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path, size_t max_bytes) {
  const auto failure = [&] { return absl::ErrnoToStatus(errno, "cannot read " + path.string()); };
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return failure();
  const absl::Cleanup closer = [fd] { close(fd); };

  std::string text;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t count = read(fd, buffer.data(), buffer.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return failure();
    text.append(buffer.data(), count);
    if (text.size() > max_bytes) {
      return InvalidArgument(path.string(), " is over the limit of ", max_bytes, " bytes");
    }
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace longleaf
