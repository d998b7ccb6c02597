// A copy between two layouts whose elements lie side by side along different axes. Taken in the
// order of either one, it would use a single element of each cache line of the other.
#pragma once

#include "core/array_view.h"

namespace nonlin::cpu {

/// Whether two arrays of one shape and type have such layouts.
bool is_transposed_copy(const ArrayView& from, const ArrayView& to);

/// Only where is_transposed_copy(). The arrays do not overlap.
void copy_transposed(const ArrayView& from, const ArrayView& to);

}  // namespace nonlin::cpu
