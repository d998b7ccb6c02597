// Parts of Backend::elementwise, for callers that have done the rest.
#pragma once

#include <span>

#include "core/array_view.h"
#include "core/elementwise.h"

namespace nonlin::cpu {

/// The op, with `y_type` and the results that its forward stores in that at a clamp's ends, if any.
ElementwiseOp with_output_ends(ElementwiseOp op, DType y_type);

/// A pass from y must have those ends.
void run_elementwise(const Kernel& kernel, std::span<const ArrayView> inputs, const ArrayView& out);

/// The same for packed float32 or float64, on this thread. There are two inputs, of which a forward
/// pass reads the first.
void run_on_few(const Kernel& kernel, DType dtype, const void* const* inputs, void* out,
                int64_t count);

}  // namespace nonlin::cpu
