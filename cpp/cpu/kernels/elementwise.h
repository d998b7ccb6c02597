#pragma once

#include <cstdint>

#include "core/elementwise.h"
#include "cpu/sizes.h"
#include "ops/list.h"

namespace nonlin::cpu {

struct ElementwiseRun {
  const void* inputs[kMaxOperands];
  void* out;
  /// A multiple of kStep. Callers pad what is left over, so that an element's bits never depend on
  /// its position.
  int64_t count;
  /// Write past the caches. `out` is then aligned to kCacheLine, and the caller fences.
  bool stream;
  /// The inputs come from memory, and not from a cache.
  bool prefetch;
  /// For the partials. It is never streamed.
  void* second_out = nullptr;
};

using ElementwiseKernel = void (*)(const Params&, const ElementwiseRun&);

struct OpKernels {
  /// Indexed by DType and Pass. Null where the op has no such pass, or none for a 16-bit type.
  ElementwiseKernel passes[4][kPassCount];
  bool needs_output_ends, is_cheap, reads_nothing;
};

struct ElementwiseKernels {
  OpKernels ops[kOpCount];
};

}  // namespace nonlin::cpu
