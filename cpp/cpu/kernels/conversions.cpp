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

}  // namespace

extern constinit const cpu::Conversions conversions = {widen<Float16>, widen<BFloat16>,
                                                       narrow<Float16>, narrow<BFloat16>};

}  // namespace nonlin::NL_ISA
