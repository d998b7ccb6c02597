// A call's sizes and arrays, and how its keys are cut. No cut that a sum depends on follows from
// the threads, or from the number of heads.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/attention/heads.h"
#include "cpu/runtime/isa.h"
#include "cpu/sizes.h"

namespace nonlin::cpu::attention {

/// The queries that share one head of keys, with all that they read.
struct Heads {
  Head q, k, v, where, bias, keep;
};

template <class T>
class Problem {
 public:
  /// `y` is the result or its gradient.
  Problem(const AttentionLayer& given, const ArrayView& y)
      : layer(given),
        queries(length_of(y, 2)),
        keys(length_of(given.k, 2)),
        features(length_of(given.q, 1)),
        value_features(length_of(y, 1)),
        leading(leading_lengths(given, y)),
        group(length_of(y, 3) / std::max<int64_t>(leading.back(), 1)),
        q_(of_queries(given.q, features)),
        k_(of_keys(given.k, features)),
        v_(of_keys(given.v, value_features)),
        where_(of_queries(given.where, keys)),
        bias_(of_queries(given.bias, keys)),
        keep_(of_queries(given.keep, given.is_keep_packed ? ceil_div(keys, 8) : keys)) {
    require(group * leading.back() == length_of(y, 3), "the heads do not fall into groups");
    for (const OptionalView& mask : {given.where, given.keep}) {
      require(!mask || item_size(mask->dtype) == 1, "a mask must have bytes");
    }
    // The queries take a power of two and the sign, which is exact and keeps the products in range.
    const double size = std::abs(given.scale);
    unit = size == 0 ? 0 : T(std::copysign(std::exp2(std::min(std::logb(size), 0.0)), given.scale));
    const T rate = unit == 0 ? 1 : T(given.scale / unit);
    const bool is_late = !given.bias && given.softcap == 0;
    softening = {rate, T(given.softcap), is_late ? rate : 1, int(std::bit_width(uint64_t(keys))),
                 is_late};
  }

  const AttentionLayer& layer;
  const int64_t queries, keys, features, value_features;
  const std::vector<int64_t> leading;
  /// The heads of queries for each head of keys, and all their rows.
  const int64_t group, rows = group * queries;
  /// A tile's keys and values take at most half of a small second-level cache.
  const int64_t tile_keys = std::clamp<int64_t>(
      (256 << 10) / sizeof(T) / std::max<int64_t>(features + value_features, 1) / kStep * kStep,
      kStep, kMostTileKeys);
  const int64_t tiles = ceil_div(keys, tile_keys);

  const PanelKernels<T>& panels = selected_kernels().panels.template of<T>();
  const ProductKernels<T>& thin = selected_kernels().products.template of<T>();
  const AttentionKernels<T>& kernels = selected_kernels().attention.template of<T>();
  /// So few queries do not repay packing the keys.
  const bool is_thin = thin.dot_rows && queries <= 4 && features > 0 && value_features > 0;

  T unit;
  Softening<T> softening;

  HeadArray of_queries(const OptionalView& view, int64_t columns) const {
    return view ? HeadArray(*view, leading, group, queries, columns) : HeadArray();
  }
  HeadArray of_keys(const OptionalView& view, int64_t columns) const {
    return view ? HeadArray(*view, leading, 1, keys, columns) : HeadArray();
  }
  Heads heads(const Index& at) const {
    return {q_[at], k_[at], v_[at], where_[at], bias_[at], keep_[at]};
  }

  /// How many indices there are along the axes that `counts`.
  int64_t count(auto counts) const {
    int64_t product = 1;
    for (size_t axis = 0; axis < leading.size(); ++axis)
      product *= counts(axis) ? leading[axis] : 1;
    return product;
  }
  /// Sets those axes of the index from its number among them.
  void locate(int64_t number, Index& index, auto counts) const {
    for (size_t axis = leading.size(); axis-- > 0;) {
      if (counts(axis)) index[axis] = number % leading[axis], number /= leading[axis];
    }
  }

  Slice tile(int64_t number) const { return Slice{0, keys}.piece(number, tile_keys); }
  /// How many of the first keys the diagonal leaves to a row.
  int64_t reach(int64_t row) const {
    return std::clamp<int64_t>((row < queries ? row : row % queries) + layer.diagonal + 1, 0, keys);
  }
  int64_t tiles_in_reach(Slice block) const {
    const bool spans_heads = block.first % queries + block.count > queries;
    return ceil_div(reach(spans_heads ? queries - 1 : block.first + block.count - 1), tile_keys);
  }
  /// In multiplications, for each head of keys.
  double work() const {
    return double(rows + 8) * double(keys) * double(features + value_features + 16);
  }

  /// Copies the rows of a block, each times the factor.
  void read_scaled(const Head& head, Slice block, int64_t columns, T factor, T* to) const {
    if (head.has_plain_rows<T>()) {
      for (int64_t i = 0; i < block.count; ++i) {
        panels.scale(to + i * columns, head.row<T>(block.first + i), factor, columns);
      }
    } else {
      head.copy_to(to, block, {0, columns});
      panels.scale(to, to, factor, block.count * columns);
    }
  }

 private:
  static std::vector<int64_t> leading_lengths(const AttentionLayer& layer, const ArrayView& y) {
    std::vector<int64_t> lengths(y.shape.begin(), y.shape.begin() + std::max(y.rank() - 3, 0));
    const int64_t heads = length_of(layer.k, 3);
    lengths.push_back(heads == 1 ? length_of(layer.v, 3) : heads);
    return lengths;
  }

  const HeadArray q_, k_, v_, where_, bias_, keep_;
};

/// A query's sums over the keys so far, which are of weights relative to the highest score.
template <class T>
struct RunningSums {
  T highest = -std::numeric_limits<T>::max();
  /// Of the weights, and of those times their gradients.
  double weights = 0, gradients = 0;

  /// What turns a weight relative to a lower score into one relative to ours.
  double decay_from(T lower, T rate) const {
    return lower == highest ? 1 : std::exp((double(lower) - highest) * rate);
  }
  /// Returns the factor by which the sums have shrunk.
  T raise_to(T score, T rate) {
    if (score <= highest) return 1;
    const T lower = std::exchange(highest, score);
    const T decay = weights == 0 ? 1 : T(decay_from(lower, rate));
    weights *= decay, gradients *= decay;
    return decay;
  }
  /// The sums of all a query's segments, which lie `step` apart.
  static RunningSums merged(const RunningSums* each, int64_t count, int64_t step, T rate) {
    RunningSums all;
    for (int64_t i = 0; i < count; ++i) all.highest = std::max(all.highest, each[i * step].highest);
    for (int64_t i = 0; i < count; ++i) {
      const RunningSums& part = each[i * step];
      if (part.weights == 0) continue;
      const double decay = all.decay_from(part.highest, rate);
      all.weights += decay * part.weights, all.gradients += decay * part.gradients;
    }
    return all;
  }
  /// What turns a weight relative to that score into a probability. It is 0 if no key was seen.
  double normalizer(T score, T rate) const {
    return weights == 0 ? 0 : decay_from(score, rate) / weights;
  }
};

}  // namespace nonlin::cpu::attention
