// A bit for each key of a tile.
#pragma once

#include <bit>
#include <cstring>

#include "core/counts.h"
#include "cpu/kernels/attention.h"

namespace nonlin::cpu::attention {

/// Writes whole bytes, with zeros after the last bit.
void pack_bits(const char* booleans, int64_t stride, int64_t count, uint8_t* bits);

class KeyBits {
 public:
  static KeyBits first(int count) {
    KeyBits bits;
    for (int i = 0; i < kWords; ++i, count -= 64) {
      bits.words_[i] = count >= 64 ? ~uint64_t{0} : count > 0 ? (uint64_t{1} << count) - 1 : 0;
    }
    return bits;
  }
  static KeyBits of_booleans(const char* booleans, int64_t stride, int64_t count) {
    KeyBits bits;
    pack_bits(booleans, stride, count, reinterpret_cast<uint8_t*>(bits.words_));
    return bits;
  }
  static KeyBits of_packed(const char* bytes, int64_t stride, int64_t count) {
    KeyBits bits;
    char* to = reinterpret_cast<char*>(bits.words_);
    if (stride == 1 && count == kMostTileKeys) return std::memcpy(to, bytes, count / 8), bits;
    for (int64_t i = 0; i < ceil_div(count, 8); ++i) to[i] = bytes[i * stride];
    return bits;
  }

  void operator&=(const KeyBits& other) {
    for (int i = 0; i < kWords; ++i) words_[i] &= other.words_[i];
  }
  const uint8_t* bytes() const { return reinterpret_cast<const uint8_t*>(words_); }

  /// From the first bit that is set to the last.
  KeyRange range() const {
    int low = 0, high = kWords - 1;
    while (high >= 0 && !words_[high]) --high;
    if (high < 0) return {};
    while (!words_[low]) ++low;
    return {64 * low + std::countr_zero(words_[low]),
            64 * high + int(std::bit_width(words_[high]))};
  }
  bool has_all(KeyRange keys) const {
    const KeyBits before = first(keys.begin), up_to_end = first(keys.end);
    uint64_t missing = 0;
    for (int i = 0; i < kWords; ++i)
      missing |= up_to_end.words_[i] & ~(before.words_[i] | words_[i]);
    return !missing;
  }

 private:
  static_assert(std::endian::native == std::endian::little);
  static constexpr int kWords = kMostTileKeys / 64;
  /// The kernels read four bytes at a time, and so past the last.
  uint64_t words_[kWords + 1] = {};
};

}  // namespace nonlin::cpu::attention
