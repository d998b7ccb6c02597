// The types of elements, and how a thread loads, stores and converts them.
//
// S is a type in memory, T the float or double in which it computes, and V that T as the maths of
// cpp/math takes it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "core/array_view.h"
#include "cuda/kernels/sizes.h"
#include "simd/vec.h"

#define NL_DEVICE __device__ __forceinline__

namespace nonlin::cuda {

using scalar::Vec;

template <class S>
inline constexpr bool kIsHalf = std::is_same_v<S, __half> || std::is_same_v<S, __nv_bfloat16>;

template <class S>
using Compute = std::conditional_t<std::is_same_v<S, double>, double, float>;

/// Calls visit(a value of the type).
#pragma nv_exec_check_disable
template <class Visit>
NL_INLINE auto with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::float32) return visit(float());
  if (dtype == DType::bfloat16) return visit(__nv_bfloat16());
  if (dtype == DType::float16) return visit(__half());
  return visit(double());
}

template <class Visit>
NL_DEVICE auto with_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::int8:
      return visit(int8_t());
    case DType::int16:
      return visit(int16_t());
    case DType::int32:
      return visit(int32_t());
    case DType::int64:
      return visit(int64_t());
    case DType::uint8:
      return visit(uint8_t());
    case DType::uint16:
      return visit(uint16_t());
    case DType::uint32:
      return visit(uint32_t());
    case DType::uint64:
      return visit(uint64_t());
    default:
      return with_float_type(dtype, visit);
  }
}

/// Rounds once, to nearest even.
template <class To, class From>
NL_INLINE To convert(From x) {
  if constexpr (std::is_same_v<From, To>) {
    return x;
  } else if constexpr (std::is_same_v<From, __half>) {
    return convert<To>(__half2float(x));
  } else if constexpr (std::is_same_v<From, __nv_bfloat16>) {
    return convert<To>(__bfloat162float(x));
  } else if constexpr (!kIsHalf<To>) {
    return To(x);
  } else if constexpr (std::is_integral_v<From>) {
    if constexpr (sizeof(From) == 8) {
      // The bits that a double would round away become one sticky bit.
      const From top = x >> 53;
      if (top != 0 && top != From(-1)) x = (x | ((x & 0x7ff) + 0x7ff)) & ~From(0x7ff);
    }
    return convert<To>(double(x));
  } else if constexpr (std::is_same_v<To, __half>) {
    return sizeof(From) == 8 ? __double2half(x) : __float2half_rn(float(x));
  } else {
    return sizeof(From) == 8 ? __double2bfloat16(x) : __float2bfloat16_rn(float(x));
  }
}

template <class T>
NL_DEVICE T load_as(const void* from, DType dtype) {
  return with_type(dtype, [&]<class S>(S) { return convert<T>(*static_cast<const S*>(from)); });
}

/// `dtype` is a float type.
template <class T>
NL_DEVICE void store_as(void* to, DType dtype, T value) {
  with_float_type(dtype, [&]<class S>(S) { *static_cast<S*>(to) = convert<S>(value); });
}

/// What is left of `value` in an array of this type, whose compute type is T.
template <class T>
NL_INLINE T rounded_to(DType dtype, T value) {
  if (sizeof(T) == 8 || !is_half(dtype)) return value;
  return dtype == DType::float16 ? convert<T>(convert<__half>(value))
                                 : convert<T>(convert<__nv_bfloat16>(value));
}

template <class S>
inline constexpr int kPackWidth = kPackBytes / sizeof(S);

/// One element, or as many as fill an aligned access of kPackBytes.
template <class S, int kWidth = kPackWidth<S>>
struct Pack {
  using T = Compute<S>;
  using Bits = std::conditional_t<kWidth == 1, S, uint4>;
  Bits bits;

  static NL_DEVICE Pack load(const void* from) { return {*static_cast<const Bits*>(from)}; }
  NL_DEVICE void store(void* to) const { *static_cast<Bits*>(to) = bits; }
  /// The caches give it up first.
  NL_DEVICE void store_in_passing(void* to) const { __stcs(static_cast<Bits*>(to), bits); }

  /// From an address that is only a multiple of 4, and for 16-bit types from one that is not.
  static NL_DEVICE Pack load_in_words(const char* from) {
    const auto* words = reinterpret_cast<const unsigned*>(from);
    return {{words[0], words[1], words[2], words[3]}};
  }
  static NL_DEVICE Pack load_across_words(const char* from) {
    const auto* ends = reinterpret_cast<const uint16_t*>(from);
    const auto* words = reinterpret_cast<const unsigned*>(from + 2);
    const auto joined = [](unsigned low, unsigned high) { return low >> 16 | high << 16; };
    return {{ends[0] | words[0] << 16, joined(words[0], words[1]), joined(words[1], words[2]),
             joined(words[2], ends[7])}};
  }

  static NL_DEVICE Pack filled_with(S item) {
    S items[kWidth];
    for (S& each : items) each = item;
    return of_bits(items);
  }

  NL_DEVICE void unpack(Vec<T> (&values)[kWidth]) const {
    if constexpr (kIsHalf<S> && kWidth > 1) {
      // Taken apart as words, an element costs one instruction and no register of its own.
      const unsigned words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = Vec<T>::of(half_of(words[i / 2], i % 2));
    } else {
      S items[kWidth];
      memcpy(static_cast<void*>(items), &bits, sizeof bits);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = Vec<T>::of(convert<T>(items[i]));
    }
  }

  static NL_DEVICE Pack of(const Vec<T> (&values)[kWidth]) {
    if constexpr (kIsHalf<S> && kWidth > 1) {
      // One instruction rounds two.
      decltype(pair(0, 0)) pairs[kWidth / 2];
#pragma unroll
      for (int i = 0; i < kWidth; i += 2) pairs[i / 2] = pair(values[i].r[0], values[i + 1].r[0]);
      return of_bits(pairs);
    } else {
      S items[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) items[i] = convert<S>(values[i].r[0]);
      return of_bits(items);
    }
  }

 private:
  static NL_DEVICE Pack of_bits(const void* from) {
    Pack pack;
    memcpy(static_cast<void*>(&pack.bits), from, sizeof(Bits));
    return pack;
  }

  static NL_DEVICE float half_of(unsigned word, bool is_high) {
    if constexpr (std::is_same_v<S, __half>) {
      __half2 both;
      memcpy(static_cast<void*>(&both), &word, sizeof word);
      return is_high ? __high2float(both) : __low2float(both);
    } else {
      return __builtin_bit_cast(float, is_high ? word & 0xffff0000 : word << 16);
    }
  }

  static NL_DEVICE auto pair(float low, float high) {
    if constexpr (std::is_same_v<S, __half>) {
      return __floats2half2_rn(low, high);
    } else {
      return __floats2bfloat162_rn(low, high);
    }
  }
};

}  // namespace nonlin::cuda
