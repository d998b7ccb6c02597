// Keeping the terms of a mean in range.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/rows.h"

namespace nonlin {

/// A mean's terms and its divisor are both multiplied by these powers of two, so that a row's loss
/// stays in range where its weight is extreme or its logits are further apart than any number.
struct MeanScale {
  /// The class weights take what would put the parameters out of float32's range.
  double of_parameters = 1, of_weights = 1;
};

/// It takes class weights' total to between 1/4 and 1/2, since one label may have it all.
NL_INLINE MeanScale scale_of_mean(double total_weight, bool has_class_weights) {
  if (!has_class_weights || total_weight == 0) return {0.5};
  const double power = __builtin_bit_cast(
      double, __builtin_bit_cast(uint64_t, total_weight) & (uint64_t{0x7ff} << 52));
  // The limits also serve a total that is subnormal, or has overflowed.
  const double whole = std::min(std::max(0.25 / power, 0x1p-1026), 0x1p1023);
  const double of_parameters = std::min(std::max(whole, 0x1p-64), 0x1p100);
  return {of_parameters, whole / of_parameters};
}

}  // namespace nonlin
