#include "coordinator/contexts/format.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/status.h"
#include "coordinator/limits.h"

namespace longleaf {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "LLEAFCTX";
constexpr uint32_t kVersion = 1;
constexpr size_t kMaxHeadBytes = size_t{64} << 10;
constexpr size_t kMaxPageBytes = size_t{512} << 20;

struct Header {
  uint32_t frame;
  uint32_t size;
};

template <class T>
std::string_view BytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T Load(std::string_view bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

uint64_t Chain(uint64_t checksum, std::string_view bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), checksum);
}

// Moves bytes until `field` has `size` of them, and says whether it does.
bool Fill(std::string& field, size_t size, std::string_view& bytes) {
  const size_t count = std::min(size - field.size(), bytes.size());
  field.append(bytes.substr(0, count));
  bytes.remove_prefix(count);
  return field.size() == size;
}

absl::Status Damaged(std::string_view how) {
  return absl::DataLossError(Cat("the file is damaged: ", how));
}

}  // namespace

std::string ContextEncoder::Open(internal::ContextHead head, const std::vector<int32_t>& tokens) {
  head.set_length(static_cast<int32_t>(tokens.size()));
  std::string bytes =
      Cat(kMagic, BytesOf(kVersion), Encode(Frame::kHead, head.SerializeAsString()));
  bytes += Encode(Frame::kTokens,
                  {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(int32_t)});
  return bytes;
}

std::string ContextEncoder::Encode(Frame frame, std::string_view payload) {
  const Header header{static_cast<uint32_t>(frame), static_cast<uint32_t>(payload.size())};
  checksum_ = Chain(Chain(checksum_, BytesOf(header)), payload);
  return Cat(BytesOf(header), payload, BytesOf(checksum_));
}

absl::StatusOr<Frame> ContextDecoder::Feed(std::string_view& bytes) {
  if (field_ == Field::kPreamble) {
    if (!Fill(small_, kMagic.size() + sizeof kVersion, bytes)) return Frame::kNone;
    RETURN_IF_ERROR(OnPreamble());
  }
  if (field_ == Field::kHeader) {
    if (last_ == Frame::kEnd && !bytes.empty()) return Damaged("bytes follow its end");
    if (!Fill(small_, sizeof(Header), bytes)) return Frame::kNone;
    RETURN_IF_ERROR(OnHeader());
  }
  if (field_ == Field::kPayload) {
    if (!Fill(payload_, payload_size_, bytes)) return Frame::kNone;
    field_ = Field::kChecksum;
  }
  if (!Fill(small_, sizeof checksum_, bytes)) return Frame::kNone;
  RETURN_IF_ERROR(OnChecksum());
  return last_;
}

absl::Status ContextDecoder::OnPreamble() {
  if (!small_.starts_with(kMagic)) return absl::DataLossError("this is not a context's file");
  if (const auto version = Load<uint32_t>(small_.substr(kMagic.size())); version != kVersion) {
    return absl::FailedPreconditionError(Cat("the file has format version ", version,
                                             ", and this release reads ", kVersion, "; upgrade"));
  }
  small_.clear();
  field_ = Field::kHeader;
  return absl::OkStatus();
}

absl::Status ContextDecoder::OnHeader() {
  const auto header = Load<Header>(small_);
  const auto is = [&](Frame frame) { return header.frame == static_cast<uint32_t>(frame); };
  bool sound = false;
  if (last_ == Frame::kNone) {
    sound = is(Frame::kHead) && header.size <= kMaxHeadBytes;
  } else if (last_ == Frame::kHead) {
    sound = is(Frame::kTokens) && header.size == head_.length() * sizeof(int32_t);
  } else if (is(Frame::kPage)) {
    sound = header.size <= kMaxPageBytes && ++pages_ <= head_.pages();
  } else {
    sound = is(Frame::kEnd) && header.size == 0;
  }
  if (!sound) return Damaged("a frame has the wrong kind or size");
  checksum_ = Chain(checksum_, small_);
  frame_ = static_cast<Frame>(header.frame);
  payload_size_ = header.size;
  payload_.clear();
  small_.clear();
  field_ = Field::kPayload;
  return absl::OkStatus();
}

absl::Status ContextDecoder::OnChecksum() {
  checksum_ = Chain(checksum_, payload_);
  if (checksum_ != Load<uint64_t>(small_)) return Damaged("a checksum does not match");
  if (frame_ == Frame::kHead) {
    const bool sound =
        head_.ParseFromString(payload_) && head_.length() >= 0 &&
        static_cast<size_t>(head_.length()) <= kMaxSequenceTokens &&
        (head_.pages() == 0 || (head_.pages() > 0 && head_.page_tokens() > 0 &&
                                head_.pages() <= head_.length() / head_.page_tokens()));
    if (!sound) return Damaged("its head makes no sense");
  }
  last_ = frame_;
  small_.clear();
  field_ = Field::kHeader;
  return absl::OkStatus();
}

absl::Status ContextDecoder::Finish() const {
  return last_ == Frame::kEnd ? absl::OkStatus() : Damaged("it is cut short");
}

std::vector<int32_t> ContextDecoder::TakeTokens() {
  std::vector<int32_t> tokens(head_.length());
  std::ranges::copy(payload_, reinterpret_cast<char*>(tokens.data()));
  return tokens;
}

}  // namespace longleaf
