// Attention's arrays, one head of keys at a time.
#pragma once

#include <algorithm>
#include <array>

#include "core/attention.h"
#include "core/counts.h"
#include "cpu/access/elements.h"
#include "cpu/kernels/panels.h"

namespace nonlin::cpu::attention {

/// A place along the leading axes, the last of which is that of the keys' heads.
using Index = std::array<int64_t, kMaxRank>;

/// What an array holds for one head of keys, as a matrix. The heads of queries that share those
/// keys follow each other in its rows.
struct Head {
  char* data = nullptr;
  DType dtype{};
  bool byte_swapped = false;
  int64_t rows_in_head = 1, head_stride = 0, row_stride = 0, column_stride = 0;

  explicit operator bool() const { return data; }

  char* address(int64_t row, int64_t column) const {
    const int64_t head = row < rows_in_head ? 0 : row / rows_in_head;
    return data + head * head_stride + (row - head * rows_in_head) * row_stride +
           column * column_stride;
  }

  /// Whether a kernel can take each row where it lies.
  template <class T>
  bool has_plain_rows() const {
    return dtype == kTypeOf<T> && !byte_swapped && column_stride == sizeof(T) &&
           (uintptr_t(data) | head_stride | row_stride) % sizeof(T) == 0;
  }
  template <class T>
  T* row(int64_t which, int64_t column = 0) const {
    return reinterpret_cast<T*>(address(which, column));
  }
  template <class T>
  int64_t pitch() const {
    return row_stride / int64_t(sizeof(T));
  }

  template <class T>
  Upcoming<T> upcoming(int64_t first_row, int64_t column = 0) const {
    return {has_plain_rows<T>() ? row<T>(first_row, column) : nullptr, pitch<T>()};
  }

  /// The buffers of these are packed.
  template <class T>
  void copy_to(T* buffer, Slice rows, Slice columns) const {
    for_each_part(rows, columns, [&](const Elements& part, int64_t offset, int64_t count) {
      part.copy_to(buffer + offset, 0, count);
    });
  }
  template <class T>
  void write(const T* buffer, Slice rows, int64_t columns, bool adds = false) const {
    for_each_part(rows, {0, columns}, [&](const Elements& part, int64_t offset, int64_t count) {
      adds ? part.add(0, count, buffer + offset) : part.write(0, count, buffer + offset);
    });
  }

 private:
  void for_each_part(Slice rows, Slice columns, auto visit) const {
    for (int64_t done = 0, count; done < rows.count && columns.count > 0; done += count) {
      const int64_t first = rows.first + done;
      count = std::min(rows.count - done, rows_in_head - first % rows_in_head);
      const int64_t shape[] = {count, columns.count}, strides[] = {row_stride, column_stride};
      visit(Elements({address(first, columns.first), dtype, shape, strides, byte_swapped}),
            done * columns.count, count * columns.count);
    }
  }
};

/// The length of an axis that is counted from the end. One that the array lacks has 1.
inline int64_t length_of(const ArrayView& view, int from_end) {
  return from_end <= view.rank() ? view.shape[view.rank() - from_end] : 1;
}

/// An array, broadcast to all the heads. It may be absent.
class HeadArray {
 public:
  HeadArray() = default;
  /// `leading` has the lengths of an Index. A head of keys has `heads` heads of this array.
  HeadArray(const ArrayView& view, std::span<const int64_t> leading, int64_t heads, int64_t rows,
            int64_t columns)
      : rank_(int(leading.size())) {
    require(view.rank() <= rank_ + 2, "an array has too many axes");
    const auto stride = [&](int from_end, int64_t length) {
      const int64_t own = length_of(view, from_end);
      require(own == 1 || own == length, "the arrays do not broadcast");
      return own == 1 ? 0 : view.strides[view.rank() - from_end];
    };
    const int64_t head_stride = stride(3, leading.back() * heads);
    first_ = {static_cast<char*>(view.data),
              view.dtype,
              view.byte_swapped,
              std::max<int64_t>(rows, 1),
              head_stride,
              stride(2, rows),
              columns == 1 ? item_size(view.dtype) : stride(1, columns)};
    for (int axis = 0; axis < rank_ - 1; ++axis) {
      strides_[axis] = stride(rank_ + 2 - axis, leading[axis]);
    }
    strides_[rank_ - 1] = head_stride * heads;
  }

  explicit operator bool() const { return bool(first_); }
  bool is_broadcast_along(int axis) const { return first_ && strides_[axis] == 0; }
  /// Whether no earlier index leads to the same head.
  bool is_first_visit(const Index& index) const {
    for (int axis = 0; axis < rank_; ++axis) {
      if (strides_[axis] == 0 && index[axis] > 0) return false;
    }
    return true;
  }

  Head operator[](const Index& index) const {
    Head head = first_;
    for (int axis = 0; axis < rank_; ++axis) head.data += index[axis] * strides_[axis];
    return head;
  }

 private:
  int rank_ = 0;
  Head first_;
  int64_t strides_[kMaxRank];
};

}  // namespace nonlin::cpu::attention
