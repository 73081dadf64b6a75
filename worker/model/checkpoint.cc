#include "worker/model/checkpoint.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstring>
#include <ctime>
#include <numeric>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"
#include "kernels/numbers.h"
#include "kernels/sampling.h"
#include "worker/model/fingerprint.h"

namespace longleaf {
namespace {

constexpr int kCoarsestClockSeconds = 2;  // Of a file system.

absl::StatusOr<std::set<std::string>> WeightFiles(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (exists(folder / "model.safetensors", ignored))
    return std::set<std::string>{"model.safetensors"};
  const std::filesystem::path path = folder / "model.safetensors.index.json";
  if (!exists(path, ignored)) {
    return absl::NotFoundError(Cat(folder.string(),
                                   " has no model.safetensors and no index of "
                                   "shards; use a checkpoint in safetensors form"));
  }
  ASSIGN_OR_RETURN(const Json index, ReadJsonFile(path));
  std::set<std::string> names;
  for (const Json& name : index.value("weight_map", Json())) {
    if (!name.is_string() || name.get<std::string>().find('/') != std::string::npos) {
      return InvalidArgument(path.string(), ": weight_map must name files in the same folder");
    }
    names.insert(name.get<std::string>());
  }
  if (names.empty()) return InvalidArgument(path.string(), " has no weight_map");
  return names;
}

std::string UsualName(const std::string& name) {
  return absl::StrReplaceAll(name, {{"language_model.model.", "model."},
                                    {"model.language_model.", "model."},
                                    {"language_model.lm_head", "lm_head"},
                                    {"block_sparse_moe.e_score", "mlp.gate.e_score"},
                                    {"block_sparse_moe.", "mlp."},
                                    {"self_attn.index_", "self_attn.indexer."},
                                    {"w1.weight", "gate_proj.weight"},
                                    {"w2.weight", "down_proj.weight"},
                                    {"w3.weight", "up_proj.weight"}});
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::filesystem::path& folder) {
  Checkpoint checkpoint;
  checkpoint.folder_ = folder;
  ASSIGN_OR_RETURN(const std::set<std::string> names, WeightFiles(folder));
  for (const std::string& name : names) {
    if (const absl::Status status = checkpoint.AddFile(folder / name); !status.ok()) {
      return absl::Status(status.code(), Cat((folder / name).string(), ": ", status.message(),
                                             "; download it again"));
    }
  }
  WeightsFingerprint::Files files;
  for (const File& file : checkpoint.files_) {
    files.mappings.push_back(file.mapping);
    files.versions += file.version;
    files.are_settled &= std::time(nullptr) - file.changed > kCoarsestClockSeconds;
  }
  checkpoint.fingerprint_ = WeightsFingerprint::Start(checkpoint.tensors_, std::move(files));
  return checkpoint;
}

absl::Status Checkpoint::AddFile(const std::filesystem::path& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return absl::ErrnoToStatus(errno, "cannot open");
  const absl::Cleanup closer = [fd] { close(fd); };
  struct stat info{};
  if (fstat(fd, &info) != 0 || info.st_size == 0) return InvalidArgument("the file is empty");
  const auto size = static_cast<size_t>(info.st_size);
  void* mapping = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (mapping == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map");
  files_.push_back(
      {{static_cast<std::byte*>(mapping), [size](std::byte* start) { munmap(start, size); }},
       size,
       // Unlike the time of modification, the time of change cannot be set back.
       Cat(path.string(), " ", info.st_ino, " ", size, " ", info.st_mtim.tv_sec, " ",
           info.st_ctim.tv_sec, ".", info.st_ctim.tv_nsec, "\n"),
       info.st_ctim.tv_sec});
  ASSIGN_OR_RETURN(auto tensors, ParseSafetensors({files_.back().mapping.get(), size}));
  for (auto& [name, tensor] : tensors) tensors_.emplace(UsualName(name), std::move(tensor));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Checkpoint::Matrix(const std::string& name, int rows, int columns) {
  return files_.empty() ? MakeUp(name, rows, columns) : Find(name, {rows, columns});
}

absl::StatusOr<Tensor> Checkpoint::Stacked(const std::string& name, int index, int count, int rows,
                                           int columns) {
  ASSIGN_OR_RETURN(const Tensor all, Find(name, {count, rows, columns}));
  return all.Rows({index * rows, (index + 1) * rows});
}

Tensor Checkpoint::Copy(Tensor tensor, int rows, int columns) {
  std::vector<float>& numbers = copies_.emplace_back(int64_t{rows} * columns);
  const Tensor copy{reinterpret_cast<std::byte*>(numbers.data()), DType::kF32, rows, columns,
                    columns};
  for (int row = 0; row < tensor.rows; ++row) {
    Convert(tensor.Row(row), tensor.type, copy.Row(row), copy.type, tensor.columns);
  }
  return copy;
}

absl::StatusOr<std::vector<float>> Checkpoint::Vector(const std::string& name, int size) {
  std::vector<float> values(size, name.ends_with("bias") ? 0 : 1);
  if (files_.empty()) return values;
  ASSIGN_OR_RETURN(const Tensor stored, Find(name, {size}));
  Convert(stored.data, stored.type, values.data(), DType::kF32, size);
  return values;
}

absl::StatusOr<Tensor> Checkpoint::Find(const std::string& name,
                                        const std::vector<int64_t>& shape) {
  const auto fault = [&](const auto&... pieces) {
    return InvalidArgument(folder_.string(), ": the tensor ", name, pieces...);
  };
  const auto entry = tensors_.find(name);
  if (entry == tensors_.end()) return fault(" is missing; check that config.json is this model's");
  const StoredTensor& stored = entry->second;
  static const std::map<std::string, DType> types = {
      {"BF16", DType::kBF16}, {"F16", DType::kF16}, {"F32", DType::kF32}};
  if (!types.contains(stored.type)) {
    return fault(" is ", absl::CHexEscape(stored.type), "; use a bf16, f16 or f32 checkpoint");
  }
  if (stored.shape != shape) {
    return fault(" has the shape [", absl::StrJoin(stored.shape, ", "), "], not [",
                 absl::StrJoin(shape, ", "), "]; check that config.json is this model's");
  }
  const int64_t rows =
      std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies<>());
  const Tensor tensor{const_cast<std::byte*>(stored.bytes.data()), types.at(stored.type),
                      static_cast<int>(rows), static_cast<int>(shape.back()), shape.back()};
  if (rows > INT32_MAX || std::ssize(stored.bytes) != rows * tensor.stride * SizeOf(tensor.type)) {
    return fault(" does not have the bytes that its shape needs; download it again");
  }
  return tensor;
}

Tensor Checkpoint::MakeUp(const std::string& name, int rows, int columns) {
  std::vector<uint16_t>& numbers = made_up_.emplace_back(int64_t{rows} * columns);
  const uint64_t key = XXH3_64bits(name.data(), name.size());
  // A random sign and mantissa, on an exponent that keeps a product's variance near its input's.
  const uint64_t exponent = BF16(1 / std::sqrt(static_cast<float>(columns))).bits & 0x7F80;
  for (size_t i = 0; i < numbers.size(); i += 4) {
    const uint64_t four = (Mix(key, i) & 0x807F807F807F807F) | exponent * 0x0001000100010001;
    std::memcpy(&numbers[i], &four, sizeof(four));
  }
  return {reinterpret_cast<std::byte*>(numbers.data()), DType::kBF16, rows, columns, columns};
}

void Checkpoint::Trim() {
  made_up_.clear();
  copies_.clear();
  for (const File& file : files_) madvise(file.mapping.get(), file.size, MADV_DONTNEED);
}

bool Checkpoint::HasOwnHead() const {
  const auto input = tensors_.find("model.embed_tokens.weight");
  const auto output = tensors_.find("lm_head.weight");
  if (input == tensors_.end() || output == tensors_.end()) return false;
  const std::span<const std::byte> ours = input->second.bytes;
  const std::span<const std::byte> theirs = output->second.bytes;
  return ours.size() != theirs.size() || std::memcmp(ours.data(), theirs.data(), ours.size()) != 0;
}

uint64_t Checkpoint::Fingerprint() const { return fingerprint_ ? fingerprint_->Wait() : 0; }

}  // namespace longleaf
