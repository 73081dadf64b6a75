#include "worker/model/safetensors.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/escaping.h"
#include "base/json.h"
#include "base/status.h"

namespace longleaf {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

bool HasSizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  return entry.contains(key) && entry[key].is_array() && std::ranges::all_of(entry[key], is_size);
}

absl::StatusOr<StoredTensor> ParseEntry(const Json& entry, std::span<const std::byte> data) {
  if (!HasSizes(entry, "shape") || !HasSizes(entry, "data_offsets") ||
      entry["data_offsets"].size() != 2 || !entry.contains("dtype") ||
      !entry["dtype"].is_string()) {
    return InvalidArgument("its entry in the header is malformed");
  }
  const auto begin = entry["data_offsets"][0].get<uint64_t>();
  const auto end = entry["data_offsets"][1].get<uint64_t>();
  if (begin > end || end > data.size()) return InvalidArgument("the file is cut short");
  return StoredTensor{entry["dtype"].get<std::string>(), entry["shape"].get<std::vector<int64_t>>(),
                      data.subspan(begin, end - begin)};
}

}  // namespace

absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(
    std::span<const std::byte> file) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (text.starts_with("version https://git-lfs")) {
    return InvalidArgument("this is a Git LFS pointer, not the weights");
  }
  uint64_t length = 0;
  if (file.size() < sizeof(length)) return InvalidArgument("the file is cut short");
  std::memcpy(&length, file.data(), sizeof(length));
  if (length > kMaxHeaderBytes) return InvalidArgument("this is not a safetensors file");
  if (length > file.size() - sizeof(length)) return InvalidArgument("the file is cut short");

  ASSIGN_OR_RETURN(const Json header, ParseJson(text.substr(sizeof(length), length)));
  if (!header.is_object()) return InvalidArgument("this is not a safetensors file");
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    absl::StatusOr<StoredTensor> tensor = ParseEntry(entry, file.subspan(sizeof(length) + length));
    if (!tensor.ok()) return Annotate(tensor.status(), absl::CHexEscape(name));
    tensors.emplace(name, *std::move(tensor));
  }
  return tensors;
}

}  // namespace longleaf
