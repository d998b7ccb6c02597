#pragma once

#include <bit>
#include <cstdint>

#include "core/attributes.h"

namespace nonlin::cuda {

/// Divides by a multiplication, since a GPU has no instruction for it. The default gives 0.
class QuickDivisor {
 public:
  /// Of a divisor and of a dividend.
  static constexpr int64_t kLargest = INT32_MAX;

  QuickDivisor() = default;
  explicit QuickDivisor(int64_t divisor)
      : shift_(31 + std::bit_width(uint32_t(divisor - 1))),
        multiplier_(uint32_t(((uint64_t{1} << shift_) + divisor - 1) / divisor)) {}

  NL_INLINE uint32_t quotient(uint32_t dividend) const {
    return uint32_t(uint64_t{dividend} * multiplier_ >> shift_);
  }

 private:
  uint32_t shift_ = 0, multiplier_ = 0;
};

}  // namespace nonlin::cuda
