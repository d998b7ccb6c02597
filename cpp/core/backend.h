// What runs a call, once Python has reduced it to a plain problem.
#pragma once

#include <span>
#include <stdexcept>
#include <string>

#include "core/array_view.h"
#include "core/attention.h"
#include "core/elementwise.h"
#include "core/layers.h"
#include "core/link.h"
#include "core/rows.h"

// Every call but elementwise(): its method, its struct, and what a backend without it lacks.
// clang-format off
#define NL_FOR_EACH_GPU_CALL(X)                                 \
  X(rows, RowCall, "functions over rows")                       \
  X(lrn, LrnCall, "LRN")                                        \
  X(bilinear, BilinearCall, "bilinear layer")                   \
  X(bilinear_backward, BilinearBackwardCall, "bilinear layer")  \
  X(copy, CopyCall, "copies")                                   \
  X(matmul, MatmulCall, "matrix products")
#define NL_FOR_EACH_CALL(X)                                          \
  NL_FOR_EACH_GPU_CALL(X)                                            \
  X(attention, AttentionCall, "fused attention")                     \
  X(attention_backward, AttentionBackwardCall, "fused attention")    \
  X(pack_bits, PackBitsCall, "packing of bits")
// clang-format on
#define NL_OVERRIDE_CALL(method, Call, what) void method(const Call& call) const override;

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

#define NL_DECLARE_CALL(method, Call, what) \
  virtual void method(const Call&) const { lacks(what); }
  NL_FOR_EACH_CALL(NL_DECLARE_CALL)

 private:
  virtual void lacks(const std::string& what) const {
    throw BackendError("this backend has no " + what);
  }
};

}  // namespace nonlin
