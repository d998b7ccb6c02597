#include "cpu/access/elements.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/attributes.h"
#include "cpu/runtime/isa.h"
#include "cpu/sizes.h"

namespace nonlin::cpu {
namespace {

uint16_t swap_bytes(uint16_t word) { return __builtin_bswap16(word); }
uint32_t swap_bytes(uint32_t word) { return __builtin_bswap32(word); }
uint64_t swap_bytes(uint64_t word) { return __builtin_bswap64(word); }

/// Whether so many bytes take less time to copy than a call of memcpy does.
bool is_short_run(int64_t bytes) { return 16 <= bytes && bytes <= 64; }

NL_INLINE void copy_short_run(const char* from, char* to, int64_t bytes) {
  const int64_t last = bytes - 16, near = std::min<int64_t>(16, last);
  const auto copy = [&](int64_t at) { std::memcpy(to + at, from + at, 16); };
  copy(0), copy(near);
  if (last > 32) copy(32);
  copy(last);
}

template <class Word, bool kSwap>
void copy_words(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t count) {
  if (!kSwap && to_stride == sizeof(Word)) {
    if (from_stride == sizeof(Word)) return void(std::memcpy(to, from, count * sizeof(Word)));
    if (from_stride == 0) {
      constexpr int kRun = 32 / sizeof(Word);
      Word run[kRun];
      for (Word& word : run) std::memcpy(&word, from, sizeof word);
      for (; count >= kRun; count -= kRun, to += sizeof run) std::memcpy(to, run, sizeof run);
    }
    if constexpr (sizeof(Word) == 4) {
      // The stores set the pace, so four words share one.
      using Four = uint32_t __attribute__((vector_size(16)));
      if (from_stride == 2 * sizeof(Word)) {
        // The second load ends with the last word that is wanted.
#pragma GCC unroll 2
        for (; count >= 4; count -= 4, from += 2 * sizeof(Four), to += sizeof(Four)) {
          Four low, high;
          std::memcpy(&low, from, sizeof low);
          std::memcpy(&high, from + 3 * sizeof(Word), sizeof high);
          const Four four = __builtin_shufflevector(low, high, 0, 2, 5, 7);
          std::memcpy(to, &four, sizeof four);
        }
      }
      const auto word = [&](int i) {
        Word value;
        std::memcpy(&value, from + i * from_stride, sizeof value);
        return value;
      };
#pragma GCC unroll 2
      for (; count >= 4; count -= 4, from += 4 * from_stride, to += sizeof(Four)) {
        const Four four{word(0), word(1), word(2), word(3)};
        std::memcpy(to, &four, sizeof four);
      }
    }
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    Word word;
    std::memcpy(&word, from + i * from_stride, sizeof word);
    if constexpr (kSwap) word = swap_bytes(word);
    std::memcpy(to + i * to_stride, &word, sizeof word);
  }
}

auto* word_copier(int item_size, bool swap) {
  if (item_size == 1) return copy_words<uint8_t, false>;
  if (item_size == 2) return swap ? copy_words<uint16_t, true> : copy_words<uint16_t, false>;
  if (item_size == 4) return swap ? copy_words<uint32_t, true> : copy_words<uint32_t, false>;
  return swap ? copy_words<uint64_t, true> : copy_words<uint64_t, false>;
}

template <class From, class To>
void cast(const void* from, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, static_cast<const char*>(from) + i * sizeof value, sizeof value);
    if constexpr (std::is_same_v<From, uint64_t> && std::is_integral_v<To>) {
      value = std::min<From>(value, std::numeric_limits<To>::max());
    }
    static_cast<To*>(to)[i] = To(value);
  }
}

template <class To>
Conversion cast_from(DType dtype) {
  // In the order of DType.
  constexpr Conversion kCasts[] = {nullptr,
                                   nullptr,
                                   cast<float, To>,
                                   cast<double, To>,
                                   cast<int8_t, To>,
                                   cast<int16_t, To>,
                                   cast<int32_t, To>,
                                   cast<int64_t, To>,
                                   cast<uint8_t, To>,
                                   cast<uint16_t, To>,
                                   cast<uint32_t, To>,
                                   cast<uint64_t, To>};
  return kCasts[int(dtype)];
}

/// There is none between a 16-bit type and anything but float32.
Conversion conversion(DType from, DType to) {
  const Conversions& kernels = selected_kernels().conversions;
  if (is_half(from)) return from == DType::float16 ? kernels.from_float16 : kernels.from_bfloat16;
  if (is_half(to)) return to == DType::float16 ? kernels.to_float16 : kernels.to_bfloat16;
  if (to == DType::int64) return cast_from<int64_t>(from);
  if (from == DType::uint8) {
    return to == DType::float64 ? kernels.bytes_to_float64 : kernels.bytes_to_float32;
  }
  return to == DType::float64 ? cast_from<double>(from) : cast_from<float>(from);
}

/// Rounds to odd, after which rounding to 16 bits is as good as rounding once.
float narrowed(double x) {
  const float nearest = float(x);
  const uint32_t toward_zero = std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(x));
  return std::bit_cast<float>(toward_zero | (nearest < x || nearest > x));
}

}  // namespace

Elements::Elements(const ArrayView& view)
    : data_(static_cast<char*>(view.data)), dtype_(view.dtype), byte_swapped_(view.byte_swapped) {
  require(view.rank() <= kMaxRank, "too many axes");
  const int size = item_size(dtype_);
  uintptr_t address_bits = uintptr_t(data_);
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    if (view.shape[axis] <= 1) continue;
    address_bits |= view.strides[axis];
    if (rank_ > 0 && view.strides[axis] == strides_[rank_ - 1] * shape_[rank_ - 1]) {
      shape_[rank_ - 1] *= view.shape[axis];
    } else {
      shape_[rank_] = view.shape[axis];
      strides_[rank_++] = view.strides[axis];
    }
  }
  if (rank_ == 0) shape_[0] = 1, strides_[rank_++] = size;
  is_packed_ = !byte_swapped_ && strides_[0] == size;
  is_aligned_ = (address_bits & (size - 1)) == 0;
}

char* Elements::address(int64_t index) const {
  int64_t offset = 0;
  for (int axis = 0; axis < rank_ - 1; ++axis) {
    offset += index % shape_[axis] * strides_[axis];
    index /= shape_[axis];
  }
  return data_ + offset + index * strides_[rank_ - 1];
}

char* Elements::find_packed(int64_t first, int64_t count) const {
  if (!is_packed_ || (rank_ > 1 && first % shape_[0] + count > shape_[0])) return nullptr;
  return address(first);
}

template <class CopyRow>
void Elements::for_each_row(int64_t first, int64_t count, CopyRow copy_row) const {
  int64_t position[kMaxRank];
  int64_t offset = 0;
  for (int axis = 0; axis < rank_; ++axis) {
    const bool outermost = axis == rank_ - 1;
    position[axis] = outermost ? first : first % shape_[axis];
    if (!outermost) first /= shape_[axis];
    offset += position[axis] * strides_[axis];
  }
  for (int64_t done = 0;;) {
    const int64_t length = std::min(count - done, shape_[0] - position[0]);
    copy_row(data_ + offset, done * item_size(dtype_), length);
    done += length;
    if (done == count) return;
    // Whole rows along the second axis, in a loop that keeps its counts in registers.
    const int64_t whole = shape_[0], step = strides_[1], size = item_size(dtype_);
    char* row = data_ + offset - position[0] * strides_[0];
    int64_t more = 0;
    for (const int64_t most = shape_[1] - position[1] - 1; more < most && done + whole < count;
         ++more, done += whole) {
      copy_row(row += step, done * size, whole);
    }
    position[1] += more;
    offset += more * step;
    for (int axis = 0;; ++axis) {
      offset += strides_[axis + 1] - position[axis] * strides_[axis];
      position[axis] = 0;
      if (++position[axis + 1] < shape_[axis + 1]) break;
    }
  }
}

void Elements::gather(void* to, int64_t first, int64_t count) const {
  const int size = item_size(dtype_);
  const auto copy = word_copier(size, byte_swapped_);
  const bool is_packed = is_packed_;
  for_each_row(first, count, [=, this](const char* row, int64_t packed, int64_t length) {
    char* const target = static_cast<char*>(to) + packed;
    if (is_packed && is_short_run(length * size)) return copy_short_run(row, target, length * size);
    copy(row, strides_[0], target, size, length);
  });
}

void Elements::scatter(const void* from, int64_t first, int64_t count) const {
  const int size = item_size(dtype_);
  const auto copy = word_copier(size, byte_swapped_);
  const bool is_packed = is_packed_;
  for_each_row(first, count, [=, this](char* row, int64_t packed, int64_t length) {
    const char* const source = static_cast<const char*>(from) + packed;
    if (is_packed && is_short_run(length * size)) return copy_short_run(source, row, length * size);
    copy(source, size, row, strides_[0], length);
  });
}

void Elements::copy_to(void* buffer, DType as, int64_t first, int64_t count) const {
  if (count == 0) return;
  if (as == dtype_) return gather(buffer, first, count);
  for (int64_t done = 0; done < count; done += kChunk) {
    alignas(kCacheLine) char raw[kChunk * sizeof(double)];
    const int64_t length = std::min(kChunk, count - done);
    const char* from = find_packed(first + done, length);
    if (!from) gather(raw, first + done, length), from = raw;
    char* to = static_cast<char*>(buffer) + done * item_size(as);
    if (is_half(dtype_) && as == DType::float64) {
      float floats[kChunk];
      conversion(dtype_, DType::float32)(from, floats, length);
      conversion(DType::float32, as)(floats, to, length);
    } else {
      conversion(dtype_, as)(from, to, length);
    }
  }
}

void Elements::copy_from(const void* buffer, DType as, int64_t first, int64_t count) const {
  if (count == 0) return;
  if (as == dtype_) return scatter(buffer, first, count);
  for (int64_t done = 0; done < count; done += kChunk) {
    alignas(kCacheLine) char raw[kChunk * sizeof(double)];
    const int64_t length = std::min(kChunk, count - done);
    char* to = find_packed(first + done, length);
    const void* from = static_cast<const char*>(buffer) + done * item_size(as);
    if (is_half(dtype_) && as == DType::float64) {
      float floats[kChunk];
      std::ranges::transform(std::span(static_cast<const double*>(from), length), floats, narrowed);
      conversion(DType::float32, dtype_)(floats, to ? to : raw, length);
    } else {
      conversion(as, dtype_)(from, to ? to : raw, length);
    }
    if (!to) scatter(raw, first + done, length);
  }
}

/// Calls copy_run(address, offset in the buffer, length) for what lies at equal steps in each line.
template <class CopyRun>
void Elements::for_each_even_run(Lines lines, CopyRun copy_run) const {
  // The lines are too short and too far apart for the hardware to get ahead of them.
  constexpr int64_t kLinesAhead = 8, kMostBytesAhead = 512;
  const int64_t spacing = address(lines.first + lines.step) - address(lines.first);
  for (int64_t done = 0, length; done < lines.length; done += length) {
    length = std::min(lines.length - done, shape_[0] - (lines.first + done) % shape_[0]);
    const int64_t bytes = std::min(length * strides_[0], kMostBytesAhead);
    char* const start = address(lines.first + done);
    for (int64_t line = 0; line < lines.count; ++line) {
      char* run = start + line * spacing;
      for (int64_t at = 0; at < bytes; at += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(run) + kLinesAhead * spacing + at));
      }
      copy_run(run, line * lines.pitch + done, length);
    }
  }
}

/// Whether each run takes one step: a copy, or a conversion where it lies.
bool Elements::can_copy_evenly(DType as, Lines lines) const {
  return lines.is_even && lines.count > 1 &&
         (as == dtype_ || (is_packed_ && is_half(dtype_) && as == DType::float32));
}

void Elements::copy_lines_to(void* buffer, DType as, Lines lines) const {
  const int size = item_size(as);
  char* const to = static_cast<char*>(buffer);
  if (!can_copy_evenly(as, lines)) {
    for (int64_t line = 0; line < lines.count; ++line) {
      copy_to(to + line * lines.pitch * size, as, lines.first + line * lines.step, lines.length);
    }
  } else if (as == dtype_) {
    for_each_even_run(lines, [&, copy = word_copier(size, byte_swapped_)](
                                 const char* run, int64_t offset, int64_t length) {
      copy(run, strides_[0], to + offset * size, size, length);
    });
  } else {
    for_each_even_run(lines, [&, convert = conversion(dtype_, as)](const char* run, int64_t offset,
                                                                   int64_t length) {
      convert(run, to + offset * size, length);
    });
  }
}

void Elements::copy_lines_from(const void* buffer, DType as, Lines lines) const {
  const int size = item_size(as);
  const char* const from = static_cast<const char*>(buffer);
  if (!can_copy_evenly(as, lines)) {
    for (int64_t line = 0; line < lines.count; ++line) {
      copy_from(from + line * lines.pitch * size, as, lines.first + line * lines.step,
                lines.length);
    }
  } else if (as == dtype_) {
    for_each_even_run(lines, [&, copy = word_copier(size, byte_swapped_)](char* run, int64_t offset,
                                                                          int64_t length) {
      copy(from + offset * size, size, run, strides_[0], length);
    });
  } else {
    for_each_even_run(
        lines, [&, convert = conversion(as, dtype_)](char* run, int64_t offset, int64_t length) {
          convert(from + offset * size, run, length);
        });
  }
}

void round_to(DType dtype, float* values, int64_t count) {
  if (!is_half(dtype)) return;
  constexpr int64_t kRun = 1024;
  uint16_t halves[kRun];
  for (int64_t done = 0; done < count; done += kRun) {
    const int64_t length = std::min(kRun, count - done);
    conversion(DType::float32, dtype)(values + done, halves, length);
    conversion(dtype, DType::float32)(halves, values + done, length);
  }
}

}  // namespace nonlin::cpu
