// Every window is summed afresh, so that a huge element cannot touch the windows after it.
#include "cpu/kernels/lrn.h"

#include "cpu/runtime/interrupt.h"
#include "math/power.h"
#include "simd/lanes.h"

namespace nonlin::NL_ISA {
namespace {

using namespace cpu;

constexpr int kUsualTaps = 5;

NL_INLINE int64_t length(Range range) { return range.end - range.begin; }

template <class T>
NL_INLINE Patch<T> packed(T* buffer, Region region) {
  return {buffer, length(region.places), region};
}

template <class T>
NL_INLINE Patch<const T> read_only(const Patch<T>& patch) {
  return {patch.data, patch.stride, patch.region};
}

/// The sum of `taps` runs, or of their squares. Adding them in fours keeps 16 within 6 roundings.
/// The squares start from `floor`.
template <bool kSquare, class Cursor, class T>
NL_INLINE auto sum_of_taps(Cursor place, const T* run, int64_t step, int64_t taps, T floor = 0) {
  using V = typename Cursor::Vector;
  const auto tap = [&](int64_t i) NL_LAMBDA {
    V x = place.load(run + i * step);
    return kSquare ? fma(x, x, floor) : x;
  };
  const auto plus_tap = [&](V sum, int64_t i) NL_LAMBDA {
    V x = place.load(run + i * step);
    return kSquare ? fma(x, x, sum) : sum + x;
  };
  // With so wide a window, one tile can take many seconds.
  if (__builtin_expect(taps > 1024, false) && should_stop()) return V(0);
  V sum = tap(0);
  const auto four_taps = [&](int64_t i) NL_LAMBDA {
    return plus_tap(tap(i), i + 1) + plus_tap(tap(i + 2), i + 3);
  };
  if (__builtin_expect(taps == kUsualTaps, true)) return sum + four_taps(1);
  int64_t i = 1;
  for (; (taps - i) % 4 != 0; ++i) sum = plus_tap(sum, i);
  for (; i < taps; i += 4) sum = sum + four_taps(i);
  return sum;
}

/// What is left to sum, for each element of a region, once the taps along the lines are added up.
template <class T>
struct Terms {
  Patch<const T> patch;
  Reach reach;
  /// With no taps across the lines, those along them are left too.
  int64_t step, taps;

  template <bool kSquare>
  NL_INLINE auto sums_on(int64_t line, int64_t place, T floor = 0) const {
    const Range lines = patch.region.lines;
    const int64_t first = line - reach.before > lines.begin ? line - reach.before : lines.begin;
    const int64_t end = line + reach.after < lines.end ? line + reach.after + 1 : lines.end;
    return [run = patch.at(first, place), step = step, taps = taps ? taps : end - first,
            floor](auto cursor)
               NL_LAMBDA { return sum_of_taps<kSquare>(cursor, run, step, taps, floor); };
  }
};

/// Copies term(source) into lines with zeros past the plane's edges, and sums along them.
template <class T, class Term>
NL_INLINE Terms<T> padded_terms(const Patch<const T>& source, Window window, Range places,
                                T* const* scratch, Term term) {
  const Range lines = source.region.lines, known = source.region.places;
  const Range wide = {places.begin - window.along_line.before * window.step,
                      places.end + window.along_line.after * window.step};
  const Patch<T> padded = packed(scratch[0], {lines, wide});
  if (length(wide) != length(known))
    memset(padded.data, 0, length(lines) * length(wide) * sizeof(T));
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const T* from = source.at(line, known.begin);
    T* to = padded.at(line, known.begin);
    for_each_place<Vec<T>>(
        length(known), [&](auto cursor) NL_LAMBDA { cursor.store(to, term(cursor.load(from))); });
  }

  const int64_t taps = window.along_line.before + window.along_line.after + 1;
  if (window.across_lines.before + window.across_lines.after == 0) {
    return {{padded.data, padded.stride, {lines, places}}, {0, 0}, window.step, taps};
  }
  // As one long run: what that computes between the lines is never read.
  for_each_place<Vec<T>>(
      (length(lines) - 1) * padded.stride + length(places), [&](auto cursor) NL_LAMBDA {
        cursor.store(scratch[1], sum_of_taps<false>(cursor, padded.data, window.step, taps));
      });
  return {{scratch[1], padded.stride, {lines, places}}, window.across_lines, padded.stride, 0};
}

NL_INLINE bool has_taps_along(Window window) {
  return window.along_line.before + window.along_line.after > 0;
}

// Each power takes a value and the base.

template <class V>
struct Quotients {
  /// value / base^beta, and lift / base.
  V by_power, lifted_inverse;
};

template <class V>
constexpr double kLift = LrnConstants<typename V::Scalar>::lift;

template <class V>
NL_INLINE Quotients<V> divide(V value, V power, V base) {
  return {value / power, kLift<V> / base};
}

#ifdef NL_TARGET_AVX2
/// Within 1.5 * 2^-12, which is coarser than has_rsqrt_estimate promises, but enough here.
template <class V>
  requires V::is_single
NL_INLINE V estimate_rsqrt(V x) {
  return V::generate([&](int i) NL_LAMBDA { return Register<float>::of(_mm256_rsqrt_ps(x.r[i])); });
}
#endif

template <class V>
  requires(V::is_single && V::has_rsqrt_estimate)
NL_INLINE V estimate_rsqrt(V x) {
  return x.rsqrt_estimate();
}

struct ThreeQuarters {
  template <class V>
  NL_INLINE Quotients<V> operator()(V value, V base) const {
    if constexpr (requires { estimate_rsqrt(base); }) {
      // w is near base^(-1/4), and base w^4 = 1 - e.
      V inverse_root = estimate_rsqrt(base);
      V w = inverse_root * estimate_rsqrt(inverse_root);
      V square = w * w;
      V e = fma(-(base * square), square, 1);
      V cube = square * w, fourth = square * square * kLift<V>;
      return {value * fma(cube * e, fma(e, 21.0 / 32, 0.75), cube),
              fma(fourth, fma(e, e, e), fourth)};
    } else {
      V root = sqrt(base);
      return divide(value, root * sqrt(root), base);
    }
  }
};

/// beta = 1/2 or 1.
struct RootOrWhole {
  bool root;
  template <class V>
  NL_INLINE Quotients<V> operator()(V value, V base) const {
    return divide(value, root ? sqrt(base) : base, base);
  }
};

struct AnyPower {
  double beta;
  template <class V>
  NL_INLINE Quotients<V> operator()(V value, V base) const {
    V power = RealPower<V>(beta, 0).magnitude(base).scaled().saturated();
    return divide(value, power, base);
  }
};

/// LrnConstants::base(), whose check the power need not wait for.
template <class T, class V>
NL_INLINE V base_of(const LrnConstants<T>& constants, V squares) {
  V base = fma(squares, constants.gain, constants.k);
  auto is_usual = (base >= constants.lowest_base) & (base <= constants.highest_base);
  return __builtin_expect(all(is_usual), true) ? base : constants.base(squares);
}

/// Calls visit(line, cursor, quotients of `values`) over the region of `values`.
template <class T, class Power, class Visit>
NL_INLINE void for_each_quotient(const LrnTile<T>& tile, const Patch<const T>& values,
                                 Region region, Power power, Visit visit) {
  const LrnConstants<T> constants = tile.constants;
  // Where it vanishes beside k, this keeps tiny squares from being subnormal, which is slow.
  const T floor = constants.k > constants.gain * T(0x1p-60) ? Vec<T>::smallest_normal : 0;
  const auto sweep = [&](const Terms<T>& terms, auto squares) NL_LAMBDA {
    for (int64_t line = region.lines.begin; line < region.lines.end; ++line) {
      const auto sums = terms.template sums_on<squares.value>(line, region.places.begin, floor);
      const T* run = values.at(line, region.places.begin);
      const auto finish = visit(line);
      const T* later_x = tile.x.at(line + tile.window.across_lines.after + 1, region.places.begin);
      for_each_place<Vec<T>>(length(region.places), [&](auto cursor) NL_LAMBDA {
        // A tile's lines are too short for the hardware to get ahead of them.
        cursor.prefetch(later_x);
        cursor.prefetch(run + values.stride);
        finish(cursor, power(cursor.load(run), base_of(constants, sums(cursor))));
      });
    }
  };
  if (has_taps_along(tile.window)) {
    const auto square = [&](auto x) NL_LAMBDA { return fma(x, x, floor); };
    sweep(padded_terms(tile.x, tile.window, region.places, tile.scratch, square),
          std::false_type());
  } else {
    sweep(Terms<T>{tile.x, tile.window.across_lines, tile.x.stride, 0}, std::true_type());
  }
}

/// Notices a result that is not finite.
template <class T>
struct FiniteCheck {
  Register<T> zero = 0;

  NL_INLINE void add(auto cursor, auto results) {
    cursor.masked(results).for_each_register([&](int, Register<T> part)
                                                 NL_LAMBDA { zero = bits_or(zero, part - part); });
  }
  NL_INLINE bool has_passed() const { return !any(is_nan(zero)); }
};

template <class T, class Power>
bool forward_with(const LrnTile<T>& tile, Power power) {
  const Region region = tile.out.region;
  const int64_t stride = tile.out.stride;
  FiniteCheck<T> check;
  for_each_quotient(tile, tile.x, region, power, [&](int64_t line) NL_LAMBDA {
    return [&, y = tile.out.at(line, region.places.begin)](auto cursor, auto quotients) NL_LAMBDA {
      check.add(cursor, quotients.by_power);
      cursor.prefetch(y + stride);
      cursor.store(y, quotients.by_power);
    };
  });
  return check.has_passed();
}

/// Leaves `own` and `shared` of LrnConstants in the scratch.
template <class T, class Power>
void backward_terms(const LrnTile<T>& tile, Power power) {
  const Region region = tile.dy.region;
  const int64_t place = region.places.begin;
  for_each_quotient(tile, tile.dy, region, power, [&](int64_t line) NL_LAMBDA {
    return [x = tile.x.at(line, place), own = packed(tile.scratch[2], region).at(line, place),
            shared = packed(tile.scratch[3], region).at(line, place)](auto cursor,
                                                                      auto quotients) NL_LAMBDA {
      cursor.store(own, quotients.by_power);
      cursor.store(shared, quotients.by_power * quotients.lifted_inverse * cursor.load(x));
    };
  });
}

template <class T, class Run>
NL_INLINE auto with_power(T beta, Run run) {
  if (beta == 0.75) return run(ThreeQuarters());
  if (beta == 0.5 || beta == 1) return run(RootOrWhole{beta == 0.5});
  return run(AnyPower{beta});
}

template <class T>
bool forward(const LrnTile<T>& tile) {
  return with_power(tile.constants.beta,
                    [&](auto power) NL_LAMBDA { return forward_with(tile, power); });
}

template <class T>
bool backward_result(const LrnTile<T>& tile) {
  const Region region = tile.out.region;
  const Patch<T> own = packed(tile.scratch[2], tile.dy.region);
  const Patch<const T> shared = read_only(packed(tile.scratch[3], tile.dy.region));
  const Window mirrored = tile.window.mirrored();
  const Terms<T> terms = has_taps_along(mirrored)
                             ? padded_terms(shared, mirrored, region.places, tile.scratch,
                                            [](auto term) NL_LAMBDA { return term; })
                             : Terms<T>{shared, mirrored.across_lines, shared.stride, 0};
  const T factor = tile.constants.factor;
  FiniteCheck<T> check;
  const int64_t place = region.places.begin;
  for (int64_t line = region.lines.begin; line < region.lines.end; ++line) {
    const auto sums = terms.template sums_on<false>(line, place);
    const T *x = tile.x.at(line, place), *first = own.at(line, place);
    T* dx = tile.out.at(line, place);
    for_each_place<Vec<T>>(length(region.places), [&](auto cursor) NL_LAMBDA {
      cursor.prefetch(dx + tile.out.stride);
      auto result = fma(cursor.load(x) * sums(cursor), factor, cursor.load(first));
      check.add(cursor, result);
      cursor.store(dx, result);
    });
  }
  return check.has_passed();
}

template <class T>
bool backward(const LrnTile<T>& tile) {
  with_power(tile.constants.beta, [&](auto power) NL_LAMBDA { backward_terms(tile, power); });
  return backward_result(tile);
}

}  // namespace

extern constinit const cpu::LrnKernels<float> lrn_float32 = {forward<float>, backward<float>};
extern constinit const cpu::LrnKernels<double> lrn_float64 = {forward<double>, backward<double>};

}  // namespace nonlin::NL_ISA
