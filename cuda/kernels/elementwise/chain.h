// The general way for elementwise work: any chain of ops, strides and types, in one kernel.
#pragma once

#include "core/link.h"
#include "cuda/runtime/queue.h"

namespace nonlin::cuda {

/// Runs the elements from `first` on, in C order. The links are checked and have their output ends.
/// Every array has one shape and few axes, and an operand that is not read is missing.
void launch_chain(const Queue& queue, std::span<const Link> links, int64_t first);

}  // namespace nonlin::cuda
