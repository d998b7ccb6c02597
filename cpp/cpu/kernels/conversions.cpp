#include "cpu/kernels/conversions.h"

#include "simd/half.h"

namespace nonlin::NL_ISA {
namespace {

constexpr int kAhead = 4096;

template <int kFromSize, int kToSize, class Convert>
NL_INLINE void convert_all(const void* from, void* to, int64_t count, Convert convert) {
  const char* source = static_cast<const char*>(from);
  char* target = static_cast<char*>(to);
#pragma GCC unroll 4
  for (; count >= Floats::size; count -= Floats::size) {
    // The 16-bit side is the array, of which the next piece comes after some arithmetic.
    __builtin_prefetch(
        reinterpret_cast<void*>(uintptr_t(kFromSize == 2 ? source : target) + kAhead));
    convert(source, target);
    source += Floats::size * kFromSize;
    target += Floats::size * kToSize;
  }
  if (count > 0) {
    char padded[Floats::size * kFromSize] = {}, converted[Floats::size * kToSize];
    memcpy(padded, source, count * kFromSize);
    convert(padded, converted);
    memcpy(target, converted, count * kToSize);
  }
}

template <class Half>
void widen(const void* from, void* to, int64_t count) {
  convert_all<2, 4>(from, to, count,
                    [](const void* a, void* b) NL_LAMBDA { Half::load(a).store(b); });
}

template <class Half>
void narrow(const void* from, void* to, int64_t count) {
  convert_all<4, 2>(from, to, count,
                    [](const void* a, void* b) NL_LAMBDA { Half::store(b, Floats::load(a)); });
}

template <class T>
void from_bytes(const void* __restrict from, void* __restrict to, int64_t count) {
  const uint8_t* bytes = static_cast<const uint8_t*>(from);
  T* values = static_cast<T*>(to);
  // The compiler vectorizes a loop of a fixed length.
  for (; count >= 64; count -= 64, bytes += 64, values += 64) {
    for (int i = 0; i < 64; ++i) values[i] = bytes[i];
  }
  for (int64_t i = 0; i < count; ++i) values[i] = bytes[i];
}

}  // namespace

extern constinit const cpu::Conversions conversions = {widen<Float16>,    widen<BFloat16>,
                                                       narrow<Float16>,   narrow<BFloat16>,
                                                       from_bytes<float>, from_bytes<double>};

}  // namespace nonlin::NL_ISA
