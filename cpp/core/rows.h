// The plain problem to which Python reduces every function over rows.
#pragma once

#include <algorithm>

#include "core/array_view.h"
#include "core/elementwise.h"
#include "core/fields.h"

namespace nonlin {

inline constexpr int kMaxAux = 3, kBatchSums = 2, kMoments = 4;

/// With `divisor`, nothing is computed but what a mean over these labels would divide by.
enum class Reduction { none, sum, mean, divisor };

/// Runs a struct of ops/rows. Arrays may have any strides, and types that differ.
struct RowCall {
  /// Its place in ops/rows/list.h.
  int op;
  Params params;
  /// `x`, `other` and `out` have one shape, whose last `row_rank` axes make a row. Without labels
  /// or values, `out` may be one of the two inputs. No other output overlaps anything.
  int row_rank;
  ArrayView x;
  OptionalView other = {}, out = {};

  /// One for each row, or else their sum or mean, and the gradient that comes in for that. A mean
  /// is for an op whose values and results are in proportion to its parameters.
  OptionalView values = {}, dvalues = {};
  Reduction reduction = Reduction::none;

  /// One for each place along a row.
  OptionalView weights = {};
  /// For each row, a place along it. A mean then divides by the sum of the labels' weights. One
  /// that is neither in range nor ignored throws std::out_of_range on the CPU, which with no output
  /// does nothing but check them. On a GPU it makes its row's value and results NaN.
  OptionalView labels = {};
  /// The label of a row that does not count.
  int64_t ignore_index = -1;

  /// Further inputs of x's shape, such as a mask or a bias. They are mostly broadcast.
  OptionalView aux[kMaxAux] = {};
  /// Sums over all the rows, one for each place along a row, such as a weight's gradient.
  OptionalView batch_sums[kBatchSums] = {};

  /// Only on a CPU: kMoments numbers for each row, along the first axis. A norm stores them, so
  /// that its backward can be given them and need not find them again.
  OptionalView moments = {}, known_moments = {};

  void fields(auto visit) {
    visit(op, params, row_rank, x, other, Written{out}, Written{values}, dvalues, reduction,
          weights, labels, ignore_index, aux, Written{batch_sums}, Written{moments}, known_moments);
  }

  bool has_batch_sums() const { return batch_sums[0] || batch_sums[1]; }
  int64_t rows() const { return x.size_of_axes(0, x.rank() - row_rank); }
  int64_t length() const { return x.size_of_axes(x.rank() - row_rank, x.rank()); }

  bool is_in_double() const {
    const auto is_wide = [](const OptionalView& view) {
      return view && compute_type(view->dtype) == DType::float64;
    };
    return is_wide(x) || is_wide(out) || is_wide(values);
  }

  /// Throws unless the arrays fit each other. Returns whether there is anything to do.
  bool check() const {
    require(0 <= row_rank && row_rank <= x.rank() && x.rank() <= kMaxRank,
            "the rows do not fit the array");
    for (const OptionalView& view : {other, out, aux[0], aux[1], aux[2]}) {
      require(!view || std::ranges::equal(view->shape, x.shape), "the arrays must have one shape");
    }
    for (const OptionalView& view : {out, values, batch_sums[0], batch_sums[1], moments}) {
      require(!view || is_float(view->dtype), "an output must have a float type");
    }
    for (const OptionalView& view : {values, dvalues}) {
      require(!view || view->size() == (reduction == Reduction::none ? rows() : 1),
              "expected one number for each row, or one for a reduction");
    }
    for (const OptionalView& view : {weights, batch_sums[0], batch_sums[1]}) {
      require(!view || view->size() == length(), "expected one number for each place in a row");
    }
    for (const OptionalView& view : {moments, known_moments}) {
      require(!view || view->size() == kMoments * rows(), "expected the moments of each row");
    }
    require(!labels || (labels->size() == rows() && !is_float(labels->dtype)),
            "expected one integer label for each row");
    require(reduction != Reduction::divisor || (labels && !out), "a divisor is of labels alone");
    return values || labels || x.size() > 0 || (has_batch_sums() && length() > 0);
  }
};

}  // namespace nonlin
