#pragma once

#include <cstdlib>
#include <limits>
#include <utility>

#include "core/counts.h"
#include "cpu/access/elements.h"
#include "cpu/runtime/blas.h"

namespace nonlin::cpu {

/// A matrix of any type and strides, as a product takes it: in lines, which are its rows or, if it
/// is transposed, its columns.
template <class T>
class Matrix {
 public:
  /// With the lines along memory.
  explicit Matrix(const ArrayView& view)
      : Matrix(view, view.shape[0] > 1 && (view.shape[1] == 1 || std::abs(view.strides[0]) <
                                                                     std::abs(view.strides[1]))) {}
  Matrix(const ArrayView& view, bool transposed)
      : rows(view.shape[0]),
        columns(view.shape[1]),
        is_transposed(transposed),
        length_(view.shape[!transposed]),
        lines_(lines_of(view, transposed)),
        pitch_(view.shape[transposed] > 1 ? view.strides[transposed] / int64_t(sizeof(T))
                                          : length_),
        data_(length_ <= pitch_ && pitch_ <= std::numeric_limits<int>::max() &&
                      (length_ > 1 || pitch_ == 1)
                  ? lines_.find<T>(0, length_)
                  : nullptr) {}

  const int64_t rows, columns;
  const bool is_transposed;

  /// Whether every part of it can be used where it lies.
  bool is_plain() const { return data_; }

  /// A part of it: where that lies, or else packed in `buffer`.
  Factor<T> read(Slice some_rows, Slice some_columns, T* buffer) const {
    const Slice lines = is_transposed ? some_columns : some_rows;
    const Slice along = is_transposed ? some_rows : some_columns;
    if (data_) return {data_ + lines.first * pitch_ + along.first, is_transposed, pitch_};
    const int64_t together = along.count == length_ ? lines.count : 1;
    for (int64_t line = 0; line < lines.count; line += together) {
      lines_.copy_to(buffer + line * along.count, (lines.first + line) * length_ + along.first,
                     together * along.count);
    }
    return {buffer, is_transposed, along.count};
  }

 private:
  static Elements lines_of(const ArrayView& view, bool transposed) {
    const int64_t shape[] = {view.shape[transposed], view.shape[!transposed]};
    const int64_t strides[] = {view.strides[transposed], view.strides[!transposed]};
    return Elements({view.data, view.dtype, shape, strides, view.byte_swapped});
  }

  const int64_t length_;
  const Elements lines_;
  const int64_t pitch_;
  const T* const data_;
};

}  // namespace nonlin::cpu
