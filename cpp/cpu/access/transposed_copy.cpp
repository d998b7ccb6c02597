#include "cpu/access/transposed_copy.h"

#include <cstring>

#include "core/attributes.h"
#include "cpu/runtime/threads.h"
#include "cpu/sizes.h"

namespace nonlin::cpu {
namespace {

constexpr int64_t kMinPerThread = 32768;

/// The axis along which the elements lie side by side, or -1.
int packed_axis(const ArrayView& view) {
  int axis = view.rank() - 1;
  while (axis >= 0 && (view.shape[axis] <= 1 || view.strides[axis] != item_size(view.dtype))) {
    --axis;
  }
  return axis;
}

/// A matrix whose rows are packed in `from`, and whose columns are packed in `to`.
struct Strip {
  const char* from;
  char* to;
  int64_t rows, columns, row_stride, column_stride;
};

/// Copies the square at the start of a strip that is a cache line wide.
/// Touches each line only once, since lines that are a power of two apart evict each other.
template <class Word>
NL_INLINE void copy_square(Strip strip) {
  constexpr int kSide = kCacheLine / sizeof(Word);
  Word words[kSide][kSide];
  for (int64_t row = 0; row < kSide; ++row) {
    std::memcpy(words[row], strip.from + row * strip.row_stride, kCacheLine);
  }
  for (int64_t column = 0; column < kSide; ++column) {
    char* to = strip.to + column * strip.column_stride;
#pragma GCC unroll 16
    for (int64_t row = 0; row < kSide; ++row) {
      std::memcpy(to + row * sizeof(Word), &words[row][column], sizeof(Word));
    }
  }
}

/// For no more columns than fill a cache line.
template <class Word>
void copy_strip(Strip strip) {
  constexpr int kSide = kCacheLine / sizeof(Word);
  for (; strip.columns == kSide && strip.rows >= kSide; strip.rows -= kSide) {
    copy_square<Word>(strip);
    strip.from += kSide * strip.row_stride;
    strip.to += kCacheLine;
  }
  for (int64_t column = 0; column < strip.columns; ++column) {
    const char* from = strip.from + column * sizeof(Word);
    char* to = strip.to + column * strip.column_stride;
    for (int64_t row = 0; row < strip.rows; ++row) {
      std::memcpy(to + row * sizeof(Word), from + row * strip.row_stride, sizeof(Word));
    }
  }
}

}  // namespace

bool is_transposed_copy(const ArrayView& from, const ArrayView& to) {
  if (from.dtype != to.dtype || from.byte_swapped != to.byte_swapped || !is_float(to.dtype) ||
      !std::ranges::equal(from.shape, to.shape)) {
    return false;
  }
  const int across = packed_axis(from), down = packed_axis(to);
  return across >= 0 && down >= 0 && across != down && to.size() > 0;
}

void copy_transposed(const ArrayView& from, const ArrayView& to) {
  constexpr int64_t kRows = 256;
  const int across = packed_axis(from), down = packed_axis(to), size = item_size(to.dtype);
  const auto copy = size == 2   ? copy_strip<uint16_t>
                    : size == 4 ? copy_strip<uint32_t>
                                : copy_strip<uint64_t>;
  const auto step_along = [&](int axis) {
    return axis == across ? kCacheLine / size : axis == down ? kRows : 1;
  };
  int64_t strips = 1;
  for (int axis = 0; axis < to.rank(); ++axis) strips *= ceil_div(to.shape[axis], step_along(axis));

  const auto copy_numbered = [&](int64_t number) {
    Strip strip{static_cast<const char*>(from.data),
                static_cast<char*>(to.data),
                0,
                0,
                from.strides[down],
                to.strides[across]};
    // The next strip starts in the next cache lines of `from`.
    for (int i = 0, axis = across; i < to.rank(); ++i, axis = (axis + 1) % to.rank()) {
      const Slice all{0, to.shape[axis]};
      const int64_t pieces = all.pieces(step_along(axis));
      const Slice piece = all.piece(number % pieces, step_along(axis));
      number /= pieces;
      strip.from += piece.first * from.strides[axis];
      strip.to += piece.first * to.strides[axis];
      if (axis == down) strip.rows = piece.count;
      if (axis == across) strip.columns = piece.count;
    }
    copy(strip);
  };
  const int parts = int(std::min<int64_t>(part_count(to.size(), kMinPerThread), strips));
  parallel_for(strips, parts, [&](int, int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) copy_numbered(number);
  });
}

}  // namespace nonlin::cpu
