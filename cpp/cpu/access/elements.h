#pragma once

#include <algorithm>
#include <cstdint>

#include "core/array_view.h"

namespace nonlin::cpu {

/// An array's elements, numbered in C order, whatever its strides, type and byte order. The kernels
/// see them packed and in the type `as`: where they lie if possible, and in a buffer otherwise.
class Elements {
 public:
  explicit Elements(const ArrayView& view);

  DType dtype() const { return dtype_; }
  /// How many elements lie at equal steps, once the axes that allow it are merged.
  int64_t row_length() const { return shape_[0]; }
  /// Whether each such row can be used where it lies.
  bool has_plain_rows(DType as) const { return as == dtype_ && is_packed_ && is_aligned_; }

  /// Where these elements lie, or null if they cannot be used there.
  void* find(int64_t first, int64_t count, DType as) const {
    return has_plain_rows(as) ? find_packed(first, count) : nullptr;
  }
  /// `as` is this array's type, float32 or float64, or for integers also int64.
  void copy_to(void* buffer, DType as, int64_t first, int64_t count) const;
  /// `as` is this array's type, or for floats also float32 or float64. It rounds once.
  void copy_from(const void* buffer, DType as, int64_t first, int64_t count) const;

  /// Whether `count` runs of `length` elements, one after the other, all lie in one place.
  bool repeats(int64_t first, int64_t length, int64_t count) const {
    return rank_ > 1 && shape_[0] == length && strides_[1] == 0 &&
           first / length % shape_[1] + count <= shape_[1];
  }

  /// `count` runs of `length` elements, whose numbers are `step` apart, and which are `pitch` apart
  /// in a buffer.
  struct Lines {
    int64_t first, length, step, count, pitch;
    /// Whether the step goes along one axis, so that they are evenly spaced in memory too.
    bool is_even;
  };
  /// As a copy_to() or a copy_from() for each line, but faster for short ones.
  void copy_lines_to(void* buffer, DType as, Lines lines) const;
  void copy_lines_from(const void* buffer, DType as, Lines lines) const;

  template <class T>
  void copy_lines_to(T* buffer, Lines lines) const {
    copy_lines_to(buffer, kTypeOf<T>, lines);
  }
  template <class T>
  void copy_lines_from(const T* buffer, Lines lines) const {
    copy_lines_from(buffer, kTypeOf<T>, lines);
  }
  template <class T>
  T* find(int64_t first, int64_t count) const {
    return static_cast<T*>(find(first, count, kTypeOf<T>));
  }
  template <class T>
  void copy_to(T* buffer, int64_t first, int64_t count) const {
    copy_to(buffer, kTypeOf<T>, first, count);
  }
  template <class T>
  const T* read(int64_t first, int64_t count, T* buffer) const {
    if (const T* found = find<T>(first, count)) return found;
    copy_to(buffer, first, count);
    return buffer;
  }
  /// Does nothing if `values` is where find() said that these elements lie.
  template <class T>
  void write(int64_t first, int64_t count, const T* values) const {
    if (values != find<T>(first, count)) copy_from(values, kTypeOf<T>, first, count);
  }
  template <class T>
  void add(int64_t first, int64_t count, const T* values) const {
    T sums[kChunk];
    for (int64_t done = 0; done < count; done += kChunk) {
      const int64_t length = std::min(kChunk, count - done);
      copy_to(sums, first + done, length);
      for (int64_t i = 0; i < length; ++i) sums[i] += values[done + i];
      write(first + done, length, sums);
    }
  }

 private:
  static constexpr int64_t kChunk = 1024;

  char* address(int64_t index) const;
  char* find_packed(int64_t first, int64_t count) const;
  void gather(void* to, int64_t first, int64_t count) const;
  void scatter(const void* from, int64_t first, int64_t count) const;
  template <class CopyRow>
  void for_each_row(int64_t first, int64_t count, CopyRow copy_row) const;
  template <class CopyRun>
  void for_each_even_run(Lines lines, CopyRun copy_run) const;
  bool can_copy_evenly(DType as, Lines lines) const;

  char* data_;
  DType dtype_;
  bool byte_swapped_, is_packed_, is_aligned_;
  int rank_ = 0;
  /// The innermost axis comes first.
  int64_t shape_[kMaxRank], strides_[kMaxRank];
};

/// Rounds each value to what `dtype` can hold.
void round_to(DType dtype, float* values, int64_t count);
inline void round_to(DType, double*, int64_t) {}

}  // namespace nonlin::cpu
