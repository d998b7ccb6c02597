#pragma once

#include <cstdint>

namespace nonlin::cpu {

/// Of any count, and with no need of alignment.
using Conversion = void (*)(const void* from, void* to, int64_t count);

/// Between the 16-bit types and float32, and from the bytes of a mask.
struct Conversions {
  Conversion from_float16, from_bfloat16, to_float16, to_bfloat16, bytes_to_float32,
      bytes_to_float64;
};

}  // namespace nonlin::cpu
