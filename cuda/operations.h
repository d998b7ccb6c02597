// The work of the "cuda" backend. Each function is the method of Backend that has its name.
#pragma once

#include <vector>

#include "core/backend.h"
#include "cuda/kernels/copy.h"
#include "cuda/runtime/queue.h"

namespace nonlin::cuda {

void elementwise(const Queue& queue, std::span<const Link> links);
#define NL_DECLARE_OPERATION(method, Call, what) void method(const Queue& queue, const Call& call);
NL_FOR_EACH_GPU_CALL(NL_DECLARE_OPERATION)

/// Sets the ends that a clamp's passes from y need. The host runs the op's own struct for them,
/// which gives the bits that the GPU does.
ElementwiseOp with_output_ends(ElementwiseOp op, DType y_type);
/// As elementwise(), for kernels that have their ends, from a y that has since been widened.
void elementwise_with_ends(const Queue& queue, std::vector<Link> links);

}  // namespace nonlin::cuda
