#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "cpu/access/elements.h"

namespace nonlin::cpu {

/// The order in which an output lies in memory.
class MemoryOrder {
 public:
  explicit MemoryOrder(const ArrayView& out) : out_(out) {
    require(out.rank() <= kMaxRank, "too many axes");
    for (int axis = 0; axis < out.rank(); ++axis) {
      if (out.shape[axis] != 1) axes_[rank_++] = axis;
    }
    std::sort(axes_, axes_ + rank_,
              [&](int a, int b) { return std::abs(out.strides[a]) > std::abs(out.strides[b]); });
    for (int i = 0; i < rank_; ++i) shape_[i] = out.shape[axes_[i]];
  }

  /// Broadcasts an array to the output's shape, and numbers its elements in this order.
  void flatten(const ArrayView& view, std::optional<Elements>& elements) const {
    const int missing = out_.rank() - view.rank();
    const auto fits = [](int64_t length, int64_t wanted) {
      return length == 1 || length == wanted;
    };
    require(missing >= 0 && std::ranges::equal(view.shape, out_.shape.subspan(missing), fits),
            "an input does not broadcast to the shape of the output");
    char* data = static_cast<char*>(view.data);
    int64_t strides[kMaxRank];
    for (int i = 0; i < rank_; ++i) {
      const int axis = axes_[i] - missing;
      strides[i] = axis < 0 || view.shape[axis] == 1 ? 0 : view.strides[axis];
      // An empty array may have no address.
      if (out_.strides[axes_[i]] < 0 && data) {
        data += strides[i] * (shape_[i] - 1);
        strides[i] = -strides[i];
      }
    }
    const size_t rank = rank_;
    elements.emplace(
        ArrayView{data, view.dtype, {shape_, rank}, {strides, rank}, view.byte_swapped});
  }

 private:
  const ArrayView& out_;
  int rank_ = 0;
  int axes_[kMaxRank];
  int64_t shape_[kMaxRank];
};

}  // namespace nonlin::cpu
