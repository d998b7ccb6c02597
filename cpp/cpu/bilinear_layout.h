#pragma once

#include <utility>

#include "core/layers.h"
#include "cpu/access/transposed.h"
#include "cpu/access/transposed_copy.h"
#include "cpu/runtime/scratch.h"

namespace nonlin::cpu {

/// The same layer, as the tiles take it best. Their matrix products sum over N, so x1 and x2 trade
/// places if N is tiny. They read the weight along N, so a transposed one is copied first.
class BilinearLayout {
 public:
  explicit BilinearLayout(const BilinearLayer& given)
      : swaps_sides(is_better_swapped(given)), layer(given), swapped_weight_(given.weight) {
    if (swaps_sides) {
      std::swap(layer.x1, layer.x2);
      layer.weight = swapped_weight_;
    }
    const ArrayView weight = layer.weight;
    const int size = item_size(weight.dtype);
    for (int axis = 0; axis < 3; ++axis) strides_[axis] = size * weight.size_of_axes(axis + 1, 3);
    ArrayView packed{nullptr, weight.dtype, weight.shape, strides_, weight.byte_swapped};
    if (!is_transposed_copy(weight, packed)) return;
    packed.data = copy_.emplace(size, weight.size())[0];
    copy_transposed(weight, packed);
    layer.weight = packed;
  }

  const bool swaps_sides;
  BilinearLayer layer;

 private:
  static bool is_better_swapped(const BilinearLayer& layer) {
    require(layer.weight.rank() == 3, "the weight must have three axes");
    const int64_t m = layer.weight.shape[1], n = layer.weight.shape[2];
    // Fewer rows would not pay for the copy.
    return n <= 8 && m >= 8 * n && layer.batch >= 4;
  }

  const Transposed<3> swapped_weight_;
  int64_t strides_[3];
  std::optional<Scratch<char>> copy_;
};

}  // namespace nonlin::cpu
