// The plain problems to which Python reduces LRN, the bilinear layer, copies and matrix products.
//
// Arrays may have any strides, and types that differ. The arithmetic is in the compute type of the
// result. Outputs overlap nothing, except where that is said.
#pragma once

#include <optional>

#include "core/array_view.h"
#include "core/elementwise.h"
#include "core/fields.h"

namespace nonlin {

/// All arrays have one shape. The window runs along `window_rank` axes, 1 or 2, from `window_axis`.
struct LrnCall {
  int window_axis, window_rank;
  /// How far the window reaches on each side of an element.
  int64_t before, after;
  /// The base of the power is k + gain * (the window's sum of squares).
  double k, gain, beta;
  ArrayView x;
  OptionalView dy;
  ArrayView out;

  void fields(auto visit) {
    visit(window_axis, window_rank, before, after, k, gain, beta, x, dy, Written{out});
  }
  /// Roughly how many operations it takes, where that can far exceed the arrays' sizes.
  double work() const { return double(x.size()) * (double(before) + double(after)); }
};

/// `weight` is (K, M, N). The others have M, N or K elements for each of `batch` rows.
struct BilinearLayer {
  int64_t batch;
  ArrayView x1, x2, weight;
  OptionalView bias;

  void fields(auto visit) { visit(batch, x1, x2, weight, bias); }
};

struct BilinearCall {
  BilinearLayer layer;
  std::optional<Kernel> activation;
  ArrayView out;

  void fields(auto visit) { visit(layer, activation, Written{out}); }
  double work() const { return double(layer.batch) * layer.weight.size(); }
};

struct Gradient {
  ArrayView view;
  /// Add to what it holds.
  bool accumulates;

  void fields(auto visit) { visit(Written{view}, accumulates); }
};

struct BilinearBackwardCall {
  BilinearLayer layer;
  DType compute;
  ArrayView dy;
  /// The activation's backward: a forward pass over dy, a pass from `y`, or a pass from the
  /// activation's input, which is then computed again.
  std::optional<Kernel> activation;
  OptionalView y;
  /// `dweight` has the weight's shape.
  std::optional<Gradient> dx1, dx2, dweight, dbias;

  void fields(auto visit) {
    visit(layer, compute, dy, activation, y, Written{dx1}, Written{dx2}, Written{dweight},
          Written{dbias});
  }
  double work() const { return double(layer.batch) * layer.weight.size(); }
};

/// `from` broadcasts to the shape of `to`, under the same rule for overlap as in elementwise().
/// `to` has the type of `from` or a float type, to which each element is rounded once. Indices are
/// converted as ops/indices.h says.
struct CopyCall {
  ArrayView from, to;

  void fields(auto visit) { visit(from, Written{to, false}); }
};

/// `a` is (M, K), `b` is (K, N) and `out` is (M, N). Each length is below 2^31.
struct MatmulCall {
  ArrayView a, b, out;
  /// Add to what `out` holds, which must then be packed float32 or float64.
  bool accumulates = false;

  void fields(auto visit) { visit(a, b, Written{out}, accumulates); }
};

}  // namespace nonlin
