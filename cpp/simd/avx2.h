// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "core/attributes.h"

#define NL_ISA avx2

namespace nonlin::NL_ISA {

inline constexpr int kInterleave = 4;
inline constexpr bool kFastFma = true;

/// In pieces, since a masked store takes some twenty cycles on AMD's cores.
NL_INLINE void store_words(float* to, int count, __m256 x) {
  if (count == 8) return _mm256_storeu_ps(to, x);
  __m128 rest = _mm256_castps256_ps128(x);
  if (count & 4) _mm_storeu_ps(to, rest), to += 4, rest = _mm256_extractf128_ps(x, 1);
  if (count & 2) _mm_storeu_si64(to, __m128i(rest)), to += 2, rest = _mm_movehl_ps(rest, rest);
  if (count & 1) _mm_storeu_si32(to, __m128i(rest));
}

template <class T>
struct Native;

template <>
struct Native<float> {
  using Reg = float __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));
  using Mask = Bits;

  static NL_INLINE Reg broadcast(float x) { return _mm256_set1_ps(x); }
  static NL_INLINE Reg fma(Reg a, Reg b, Reg c) { return _mm256_fmadd_ps(a, b, c); }
  static NL_INLINE Reg sqrt(Reg x) { return _mm256_sqrt_ps(x); }
  static NL_INLINE Reg floor(Reg x) { return _mm256_floor_ps(x); }
  static NL_INLINE Reg ceil(Reg x) { return _mm256_ceil_ps(x); }
  static NL_INLINE Reg nearest_even(Reg x) { return _mm256_round_ps(x, _MM_FROUND_NINT); }
  static NL_INLINE Reg min(Reg x, Reg bound) { return _mm256_min_ps(bound, x); }
  static NL_INLINE Reg max(Reg x, Reg bound) { return _mm256_max_ps(bound, x); }

  static NL_INLINE Mask less(Reg a, Reg b) { return Mask(_mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
  static NL_INLINE Mask less_equal(Reg a, Reg b) { return Mask(_mm256_cmp_ps(a, b, _CMP_LE_OQ)); }
  static NL_INLINE Mask equal(Reg a, Reg b) { return Mask(_mm256_cmp_ps(a, b, _CMP_EQ_OQ)); }
  static NL_INLINE Mask is_nan(Reg x) { return Mask(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)); }
  static NL_INLINE bool any(Mask m) { return _mm256_movemask_ps(Reg(m)) != 0; }
  static NL_INLINE Reg select(Mask m, Reg yes, Reg no) { return _mm256_blendv_ps(no, yes, Reg(m)); }

  static NL_INLINE Mask first(int count) {
    return Mask(Bits{0, 1, 2, 3, 4, 5, 6, 7} < uint32_t(count));
  }
  static NL_INLINE Reg load_first(const float* from, int count, Reg fill) {
    return select(first(count), _mm256_maskload_ps(from, __m256i(first(count))), fill);
  }
  static NL_INLINE void store_first(float* to, int count, Reg x) { store_words(to, count, x); }
  static NL_INLINE void stream(void* to, Reg x) { _mm256_stream_ps(static_cast<float*>(to), x); }
  static NL_INLINE Bits load_shorts(const void* from) {
    return Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i_u*>(from))));
  }
  static NL_INLINE void store_shorts(void* to, Bits words) {
    const __m128i low = _mm256_castsi256_si128(__m256i(words));
    const __m128i high = _mm256_extracti128_si256(__m256i(words), 1);
    _mm_storeu_si128(static_cast<__m128i_u*>(to), _mm_packus_epi32(low, high));
  }
  /// The upper halves of the words. A load that fills both lanes leaves only one shuffle to do.
  static NL_INLINE Bits load_high_shorts(const void* from) {
    const __m128i shorts = _mm_loadu_si128(static_cast<const __m128i_u*>(from));
    constexpr Bits kPlaces{0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(shorts), __m256i(kPlaces)));
  }
  static NL_INLINE Reg load_float16(const void* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i_u*>(from)));
  }
  static NL_INLINE void store_float16(void* to, Reg x) {
    _mm_storeu_si128(static_cast<__m128i_u*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  static NL_INLINE void stream_float16(void* to, Reg x) {
    _mm_stream_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct Native<double> {
  using Reg = double __attribute__((vector_size(32)));
  using Bits = uint64_t __attribute__((vector_size(32)));
  using Mask = Bits;

  static NL_INLINE Reg broadcast(double x) { return _mm256_set1_pd(x); }
  static NL_INLINE Reg fma(Reg a, Reg b, Reg c) { return _mm256_fmadd_pd(a, b, c); }
  static NL_INLINE Reg sqrt(Reg x) { return _mm256_sqrt_pd(x); }
  static NL_INLINE Reg floor(Reg x) { return _mm256_floor_pd(x); }
  static NL_INLINE Reg ceil(Reg x) { return _mm256_ceil_pd(x); }
  static NL_INLINE Reg nearest_even(Reg x) { return _mm256_round_pd(x, _MM_FROUND_NINT); }
  static NL_INLINE Reg min(Reg x, Reg bound) { return _mm256_min_pd(bound, x); }
  static NL_INLINE Reg max(Reg x, Reg bound) { return _mm256_max_pd(bound, x); }

  static NL_INLINE Mask less(Reg a, Reg b) { return Mask(_mm256_cmp_pd(a, b, _CMP_LT_OQ)); }
  static NL_INLINE Mask less_equal(Reg a, Reg b) { return Mask(_mm256_cmp_pd(a, b, _CMP_LE_OQ)); }
  static NL_INLINE Mask equal(Reg a, Reg b) { return Mask(_mm256_cmp_pd(a, b, _CMP_EQ_OQ)); }
  static NL_INLINE Mask is_nan(Reg x) { return Mask(_mm256_cmp_pd(x, x, _CMP_UNORD_Q)); }
  static NL_INLINE bool any(Mask m) { return _mm256_movemask_pd(Reg(m)) != 0; }
  static NL_INLINE Reg select(Mask m, Reg yes, Reg no) { return _mm256_blendv_pd(no, yes, Reg(m)); }

  static NL_INLINE Mask first(int count) { return Mask(Bits{0, 1, 2, 3} < uint64_t(count)); }
  static NL_INLINE Reg load_first(const double* from, int count, Reg fill) {
    return select(first(count), _mm256_maskload_pd(from, __m256i(first(count))), fill);
  }
  static NL_INLINE void store_first(double* to, int count, Reg x) {
    store_words(reinterpret_cast<float*>(to), 2 * count, _mm256_castpd_ps(x));
  }
  static NL_INLINE void stream(void* to, Reg x) { _mm256_stream_pd(static_cast<double*>(to), x); }
};

}  // namespace nonlin::NL_ISA
