// What runs a call, once Python has reduced it to a plain problem.
#pragma once

#include <span>
#include <stdexcept>

#include "core/array_view.h"
#include "core/elementwise.h"
#include "core/layers.h"
#include "core/link.h"
#include "core/rows.h"

namespace nonlin {

/// The backend cannot do this, or its device has failed. The message says why and what to do.
struct __attribute__((visibility("default"))) BackendError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Methods may be called from several threads at once. One that refuses its arguments throws
/// std::invalid_argument or BackendError before it has written anything. Any array may be empty.
class Backend {
 public:
  virtual constexpr ~Backend() {}

  /// Gives the bits of running the links one by one, each into an array like the last one's output.
  /// Operands broadcast to its shape, and are no wider than its compute type. That output does not
  /// overlap itself, and overlaps an operand only by being the very same elements. Any other output
  /// overlaps nothing.
  virtual void elementwise(std::span<const Link> links) const = 0;
  /// For a single link.
  void elementwise(const ElementwiseOp& op, Pass pass, std::span<const ArrayView> inputs,
                   const ArrayView& out) const {
    const Link link = link_of({op, pass}, inputs, out);
    elementwise({&link, 1});
  }

  /// A label that is neither in range nor ignored throws std::out_of_range on the CPU, which with
  /// no output does nothing but check them. On a GPU it makes its row's value and results NaN.
  virtual void rows(const RowCall& call) const = 0;
  virtual void lrn(const LrnCall& call) const = 0;
  virtual void bilinear(const BilinearCall& call) const = 0;
  virtual void bilinear_backward(const BilinearBackwardCall& call) const = 0;

  /// `from` broadcasts to the shape of `to`, under the same rule for overlap as in elementwise().
  /// `to` has the type of `from` or a float type, to which each element is rounded once.
  virtual void copy(const ArrayView& from, const ArrayView& to) const = 0;
  virtual void matmul(const MatmulCall& call) const = 0;
};

}  // namespace nonlin
