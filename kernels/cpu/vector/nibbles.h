// Four-bit weights: integers and E2M1. Each is looked up in a table of 16.
#pragma once

#include "kernels/cpu/vector/widened.h"

namespace longleaf {
namespace {

struct NibbleFormat {
  static constexpr int kPerWord = 8;
  static constexpr int kLongestRun = 32;
  static constexpr bool kMayHaveZeroPoints = true;

  // The integers' table, and then E2M1's.
  template <class Entry>
  static constexpr std::array<std::array<Entry, 16>, 2> Tables(auto entry_for) {
    std::array<std::array<Entry, 16>, 2> tables{};
    for (int code = 0; code < 16; ++code) {
      tables[0][code] = entry_for(static_cast<float>(code - kMiddleNibble));
      tables[1][code] = entry_for(DecodeE2M1(code));
    }
    return tables;
  }
};

// Twice a value is a signed byte, which goes to the top of an integer.
template <class F>
class NibbleCodes : public NibbleFormat {
 public:
  using Factor = F;
  static constexpr float kMagnified = 0x1p25F;

  HWY_INLINE explicit NibbleCodes(Element element)
      : doubled_(hn::LoadDup128(
            kWords, reinterpret_cast<const Word*>(&kTables[element == Element::kE2M1]))) {}

  HWY_INLINE Words Widen(Words word, int input) const {
    const int nibble = input % 2 * 4 + input / 2;
    const Words bytes = hn::TableLookupBytes(
        doubled_, Masked<0x0F0F0F0F>(nibble % 2 == 0 ? word : hn::ShiftRight<4>(word)));
    const Words top = hn::TableLookupBytesOr0(bytes, LoadWords(&kToTop[nibble / 2]));
    return hn::BitCast(kWords, hn::ConvertTo(kFloats, hn::BitCast(kInts, top)));
  }

 private:
  alignas(16) static constexpr auto kTables = Tables<int8_t>([](float value) {
    return static_cast<int8_t>(2 * value);
  });
  // For each byte of a word, the shuffle that moves it to the top and clears the rest.
  static constexpr auto kToTop = [] {
    std::array<std::array<Word, kLanes>, 4> shuffles{};
    for (int i = 0; i < 4 * kLanes; ++i)
      shuffles[i % 4][i / 4] = static_cast<Word>(i % 16) << 24 | 0x808080;
    return shuffles;
  }();

  Words doubled_;
};

#ifdef __AVX512BF16__
template <>
class NibbleCodes<BF16> : public NibbleFormat {
 public:
  using Factor = BF16;
  static constexpr float kMagnified = 1;

  HWY_INLINE explicit NibbleCodes(Element element) : values_(kTables[element == Element::kE2M1]) {}

  HWY_INLINE Words Widen(Words word, int input) const {
    return values_(hn::ShiftRightSame(word, 2 * input));
  }

 private:
  static constexpr auto kTables = Tables<uint16_t>(BitsOf);

  HalfTable values_;
};
#endif

}  // namespace
}  // namespace longleaf
