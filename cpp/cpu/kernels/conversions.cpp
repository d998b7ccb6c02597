#include "cpu/kernels/conversions.h"

#include "simd/half.h"

namespace nonlin::NL_ISA {
namespace {

constexpr int kAhead = 4096;

/// Two registers, whose 16-bit halves fill one.
using Pair = Vec<float, 2>;

template <int kFromSize, int kToSize, class Convert>
NL_INLINE void convert_all(const void* from, void* to, int64_t count, Convert convert) {
  const char* source = static_cast<const char*>(from);
  char* target = static_cast<char*>(to);
  if (count < Pair::size) {
    char padded[Pair::size * kFromSize] = {}, converted[Pair::size * kToSize];
    memcpy(padded, source, count * kFromSize);
    convert(padded, converted);
    memcpy(target, converted, count * kToSize);
    return;
  }
  const int64_t last = count - Pair::size;
#pragma GCC unroll 2
  for (int64_t at = 0; at < last; at += Pair::size) {
    // The 16-bit side is the array, of which the next piece comes after some arithmetic.
    __builtin_prefetch(
        reinterpret_cast<void*>(uintptr_t(kFromSize == 2 ? source : target) + 2 * at + kAhead));
    convert(source + at * kFromSize, target + at * kToSize);
  }
  convert(source + last * kFromSize, target + last * kToSize);
}

template <class Half>
void widen(const void* from, void* to, int64_t count) {
  convert_all<2, 4>(from, to, count, [](const char* halves, char* floats) NL_LAMBDA {
    Pair::generate([&](int i) NL_LAMBDA {
      return Half::load(halves + i * Floats::size * 2);
    }).store(floats);
  });
}

/// Takes the upper half of each lane.
template <int... kHalf>
NL_INLINE void store_upper_halves(void* to, Floats::Bits low, Floats::Bits high,
                                  std::integer_sequence<int, kHalf...>) {
  using Halves = uint16_t __attribute__((vector_size(sizeof low)));
  const Halves halves = __builtin_shufflevector(Halves(low), Halves(high), (2 * kHalf + 1)...);
  memcpy(to, &halves, sizeof halves);
}

template <class Half>
void narrow(const void* from, void* to, int64_t count) {
  convert_all<4, 2>(from, to, count, [](const char* floats, char* halves) NL_LAMBDA {
    Pair x = Pair::load(floats);
    if (std::is_same_v<Half, BFloat16> && !any(is_nan(x))) [[likely]] {
      using half_detail::to_nearest;
      return store_upper_halves(halves, to_nearest(x.bits(0), 16), to_nearest(x.bits(1), 16),
                                std::make_integer_sequence<int, Pair::size>());
    }
    x.for_each_register([&](int i, Floats part)
                            NL_LAMBDA { Half::store(halves + i * Floats::size * 2, part); });
  });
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
