// The bytes of a stored context, as docs/contexts.md describes them. Touches no file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/stored_context.pb.h"

namespace longleaf {

// In the order in which they come. Only pages repeat.
enum class Frame : uint8_t { kNone, kHead, kTokens, kPage, kEnd };

// A file is Open, any number of Pages, and Close.
class ContextEncoder {
 public:
  // Sets the head's length itself.
  std::string Open(internal::ContextHead head, const std::vector<int32_t>& tokens);
  std::string Page(std::string_view page) { return Encode(Frame::kPage, page); }
  std::string Close() { return Encode(Frame::kEnd, ""); }

 private:
  std::string Encode(Frame frame, std::string_view payload);

  uint64_t checksum_ = 0;
};

// Takes a file's bytes, cut anywhere, and holds at most one frame of them. A frame is given out
// only once its checksum has passed. Damage is DATA_LOSS, and a newer version FAILED_PRECONDITION;
// after either, stop feeding it.
class ContextDecoder {
 public:
  // Takes bytes off the front of `bytes` until a frame is whole. kNone if they ran out first.
  absl::StatusOr<Frame> Feed(std::string_view& bytes);
  // DATA_LOSS unless the last frame has come.
  absl::Status Finish() const;

  const internal::ContextHead& head() const { return head_; }
  // Each is valid just after its frame.
  std::vector<int32_t> TakeTokens();
  std::string TakePage() { return std::move(payload_); }

 private:
  enum class Field : uint8_t { kPreamble, kHeader, kPayload, kChecksum };

  absl::Status OnPreamble();
  absl::Status OnHeader();
  absl::Status OnChecksum();

  Field field_ = Field::kPreamble;
  std::string small_;  // Any field but the payload.
  std::string payload_;
  size_t payload_size_ = 0;
  Frame frame_ = Frame::kNone;  // Being read.
  Frame last_ = Frame::kNone;
  uint64_t checksum_ = 0;
  int pages_ = 0;
  internal::ContextHead head_;
};

}  // namespace longleaf
