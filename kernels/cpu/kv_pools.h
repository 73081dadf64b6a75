// Where keys, values and summaries lie in memory.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cpu/vector_kernels.h"

namespace longleaf {

inline constexpr int kMaxHeadWords = 128;

// Vectors of `words` words, in strips of keys. Summaries are kept this way too, so that one kernel
// scores both.
struct KeyPlane {
  Word* data = nullptr;
  int words = 0;

  Word* Strip(int64_t index) const { return data + index * words * kStripKeys; }
  void Read(int key, Word* to) const {
    const Word* from = Strip(key / kStripKeys) + key % kStripKeys;
    for (int word = 0; word < words; ++word) to[word] = from[word * kStripKeys];
  }
  void Write(int key, const Word* from) const {
    Word* to = Strip(key / kStripKeys) + key % kStripKeys;
    for (int word = 0; word < words; ++word) to[word * kStripKeys] = from[word];
  }
};

// In float32, one value after another. In bf16, each word has a channel of two neighbouring values.
struct ValuePlane {
  Word* data = nullptr;
  int words = 0;
  bool paired = false;

  Word* Strip(int64_t index) const { return data + index * words * kStripKeys; }
  void Read(int key, Word* to) const;
  void Write(int key, const Word* from) const;
  // Zeroes the values from `key` to the end of its strip.
  void ClearRest(int key) const;
};

// One slice of one page.
struct Slice {
  KeyPlane keys;
  ValuePlane values;
  KeyPlane window_keys;  // The same as `keys` under true positions; only on the device otherwise.
};

class KvPools {
 public:
  static absl::StatusOr<KvPools> Create(const KvShape& shape, const KvCapacity& capacity);

  std::byte* DevicePage(int place) const {
    return device_.get() + place * shape_.DevicePageBytes();
  }
  std::byte* HostPage(int place) const { return host_.get() + place * shape_.HostPageBytes(); }
  std::byte* Page(PageRef page) const {
    return page.on_device() ? DevicePage(page.home) : HostPage(page.host_place());
  }

  // `bytes` is a slice's keys and values, wherever they are.
  Slice SliceAt(std::byte* bytes) const {
    const KeyPlane keys{reinterpret_cast<Word*>(bytes), words_};
    const ValuePlane values{reinterpret_cast<Word*>(bytes + shape_.PlaneBytes()), words_,
                            shape_.type == DType::kBF16};
    return {keys, values, keys};
  }

  Slice OnDevice(int place, int slice) const {
    std::byte* page = DevicePage(place);
    Slice planes = SliceAt(page + slice * shape_.SliceBytes());
    if (shape_.rule.moves_far_keys()) {
      planes.window_keys.data =
          reinterpret_cast<Word*>(page + shape_.HostPageBytes() + slice * shape_.PlaneBytes());
    }
    return planes;
  }

  // With a "key" for each page id.
  KeyPlane Summaries(int slice) const {
    const int words = static_cast<int>(shape_.SummaryBytes() / sizeof(Word));
    return {reinterpret_cast<Word*>(summaries_.get()) + int64_t{slice} * page_ids_ * words, words};
  }

 private:
  KvShape shape_;
  int words_ = 0;  // In a head.
  int page_ids_ = 0;
  Buffer device_;
  Buffer host_;
  Buffer summaries_;
};

}  // namespace longleaf
