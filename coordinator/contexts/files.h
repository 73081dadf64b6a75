// Files that survive kills and full disks. All of this blocks. A full disk is RESOURCE_EXHAUSTED.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "coordinator/contexts/format.h"

namespace longleaf {

// An open file descriptor.
class Descriptor {
 public:
  static absl::StatusOr<Descriptor> Open(const std::filesystem::path& path, int flags);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  int fd() const { return fd_; }

 private:
  explicit Descriptor(int fd) : fd_(fd) {}

  int fd_;
};

// Replaces a file whole or not at all.
class AtomicFile {
 public:
  // What a kill leaves behind.
  static constexpr std::string_view kUnfinished = ".tmp";

  static absl::StatusOr<std::unique_ptr<AtomicFile>> Create(const std::filesystem::path& path);
  // Without Commit, leaves no trace.
  ~AtomicFile();

  absl::Status Append(std::string_view bytes);
  // The slow part of Commit, for those who would hold a lock during that.
  absl::Status Flush();
  // On success, the file outlasts a loss of power.
  absl::Status Commit();

  int64_t size() const { return size_; }

 private:
  AtomicFile(std::filesystem::path path, std::filesystem::path temporary, Descriptor file)
      : path_(std::move(path)), temporary_(std::move(temporary)), file_(std::move(file)) {}

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor file_;
  int64_t size_ = 0;
};

// Reads a context's file a frame at a time.
class ContextReader {
 public:
  // Reads as far as the head. NOT_FOUND if there is no file.
  static absl::StatusOr<ContextReader> Open(const std::filesystem::path& path);

  // Never kNone.
  absl::StatusOr<Frame> Next();
  ContextDecoder& decoder() { return decoder_; }

 private:
  explicit ContextReader(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
  ContextDecoder decoder_;
  std::string buffer_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

// Makes what was created in the folder, or removed from it, durable.
absl::Status SyncFolder(const std::filesystem::path& folder);

// Keeps out other threads and processes until it is closed, which the death of its holder does
// too. UNAVAILABLE if another keeps it for too long.
absl::StatusOr<Descriptor> LockFile(const std::filesystem::path& path);

// From errno. Names no path, since clients see it.
absl::Status DiskError(std::string_view doing);
// Whether DiskError made it, for more than a missing file.
bool IsDiskError(const absl::Status& status);

}  // namespace longleaf
