#pragma once

#include <algorithm>
#include <utility>

#include "core/array_view.h"

namespace nonlin::cpu {

/// A view of an array of kRank axes, with the last two swapped.
template <int kRank>
class Transposed {
 public:
  explicit Transposed(const ArrayView& view)
      : view_{view.data, view.dtype, shape_, strides_, view.byte_swapped} {
    swap_last(view.shape, shape_);
    swap_last(view.strides, strides_);
  }
  Transposed(const Transposed&) = delete;

  operator const ArrayView&() const { return view_; }

 private:
  static void swap_last(std::span<const int64_t> from, int64_t* to) {
    std::copy_n(from.begin(), kRank, to);
    std::swap(to[kRank - 2], to[kRank - 1]);
  }

  int64_t shape_[kRank], strides_[kRank];
  const ArrayView view_;
};

}  // namespace nonlin::cpu
