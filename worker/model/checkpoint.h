#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"
#include "worker/model/safetensors.h"

namespace longleaf {

class WeightsFingerprint;

// A model's weights on the host, under the names that transformers' text models give them. Files
// are mapped, so a rank reads only the parts that it uses.
class Checkpoint {
 public:
  // model.safetensors, or the files that model.safetensors.index.json names.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);
  // Has every tensor that it is asked for, with the same numbers on every rank.
  static Checkpoint Random() { return {}; }

  // Whether the files have it.
  bool Has(const std::string& name) const { return tensors_.contains(name); }
  // Checks the shape against the config's. Valid until the next Trim.
  absl::StatusOr<Tensor> Matrix(const std::string& name, int rows, int columns);
  // Matrix `index` of a tensor of `count`, which the files have.
  absl::StatusOr<Tensor> Stacked(const std::string& name, int index, int count, int rows,
                                 int columns);
  // A float32 copy, which may be changed, with zeros up to `rows` and `columns`. Valid as long.
  Tensor Copy(Tensor tensor, int rows, int columns);
  absl::StatusOr<std::vector<float>> Vector(const std::string& name, int size);
  // Gives back the memory behind what has been read, which the back end now has a copy of.
  void Trim();

  // Whether the files have an lm_head that is no copy of the embeddings. transformers uses such a
  // head even where the config calls the two tied.
  bool HasOwnHead() const;

  // Of every byte of every tensor. It has been under way since Open, and this waits for it.
  uint64_t Fingerprint() const;

 private:
  struct File {
    std::shared_ptr<std::byte> mapping;
    size_t size = 0;
    std::string version;
    int64_t changed = 0;  // In seconds since 1970.
  };

  absl::Status AddFile(const std::filesystem::path& path);
  absl::StatusOr<Tensor> Find(const std::string& name, const std::vector<int64_t>& shape);
  Tensor MakeUp(const std::string& name, int rows, int columns);

  std::filesystem::path folder_;
  std::vector<File> files_;
  std::map<std::string, StoredTensor> tensors_;
  std::shared_ptr<const WeightsFingerprint> fingerprint_;
  std::vector<std::vector<uint16_t>> made_up_;
  std::vector<std::vector<float>> copies_;
};

}  // namespace longleaf
