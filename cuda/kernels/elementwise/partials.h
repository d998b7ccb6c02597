// Both gradients of a function of two arrays, in one kernel.
#pragma once

#include "core/link.h"
#include "cuda/runtime/queue.h"

namespace nonlin::cuda {

/// The link is checked, and its arrays have one shape and few axes.
void launch_partials(const Queue& queue, const Link& link);

}  // namespace nonlin::cuda
