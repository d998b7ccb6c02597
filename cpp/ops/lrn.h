// Local response normalization. With base = k + gain * (the window's sum of squares):
//
//   y = x / base^beta
//   dx = dy / base^beta - 2 gain beta x * (the sum of dy x / base^(beta + 1) over the windows that
//        hold this x)
//
// The kernels compute that in the arrays' type, and make a base NaN where an underflow could spoil
// it. Every result that is not finite is then computed again with no bound on the exponent.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "math/unbounded.h"

namespace nonlin {

struct Range {
  int64_t begin, end;
};

/// How many taps there are on each side of an element.
struct Reach {
  int64_t before, after;
};

/// An array is seen as planes of lines. The window has taps on the lines around an element's own,
/// taps along its line, or both.
struct Window {
  Reach across_lines, along_line;
  /// The elements from one tap to the next along a line.
  int64_t step;

  /// For the windows that hold an element.
  NL_INLINE Window mirrored() const {
    return {{across_lines.after, across_lines.before}, {along_line.after, along_line.before}, step};
  }
};

/// A rectangle of a plane.
struct Region {
  Range lines, places;
};

/// What a kernel computes with. A backward's is dx = own + factor * (x * (the sum of shared)), with
/// own = dy / base^beta and shared = own * (lift / base) * x.
template <class T>
struct LrnConstants {
  /// An underflow in these products costs dx less than the smallest number, as long as `factor` is
  /// at most 1 and 2 beta base at most this.
  static constexpr double lift = sizeof(T) == 4 ? 0x1p48 : 0x1p400;
  T k, gain, beta, factor;
  /// Between these, the squares have their digits and the power is a normal number.
  T lowest_base, highest_base;

  static LrnConstants of(double k, double gain, double beta, bool is_backward) {
    using Limits = std::numeric_limits<T>;
    const double steepness = std::max(std::abs(beta), 1.0), factor = -2 * beta * (gain / lift);
    double highest = std::exp2((Limits::max_exponent - 8) / steepness);
    const double lowest = std::max(1 / highest, Limits::min() * 0x1p12 * std::max(gain, 1.0));
    if (is_backward) highest = std::min(highest, lift / (2 * steepness));
    const bool has_usable_factor =
        !is_backward || beta == 0 || (std::abs(factor) >= Limits::min() && std::abs(factor) <= 1);
    if (gain > 0 && (gain < Limits::min() || !has_usable_factor)) highest = -1;
    return {T(k), T(gain), T(beta), T(factor), T(lowest), T(highest)};
  }

  template <class V>
  NL_INLINE V base(V squares) const {
    V base = fma(squares, V(gain), V(k));
    return select((base >= lowest_base) & (base <= highest_base), base, V(V::nan));
  }
};

/// One result at a time. Read is called with a line and a place inside `known`.
template <class Read>
struct UnboundedLrn {
  double k, gain, beta;
  Window window;
  /// It holds all of the plane that the results depend on.
  Region known;
  Read x, dy;

  NL_INLINE double forward(int64_t line, int64_t place) const {
    const double own = x(line, place);
    return own != own ? own : double(own * base(line, place).to_the(-beta));
  }

  NL_INLINE Unbounded shared(int64_t line, int64_t place) const {
    const Unbounded below = base(line, place);
    return dy(line, place) * below.to_the(-beta) * x(line, place) / below;
  }

  /// `shared_at` gives shared(), which a caller may want to remember.
  template <class Shared>
  NL_INLINE double backward(int64_t line, int64_t place, Shared shared_at) const {
    const double own = x(line, place), gradient = dy(line, place);
    if (own != own || gradient != gradient) return own + gradient;
    const Unbounded through_bases = sum(window.mirrored(), line, place, shared_at) * own * gain;
    return double(gradient * base(line, place).to_the(-beta) + through_bases * beta * -2);
  }

 private:
  NL_INLINE Unbounded base(int64_t line, int64_t place) const {
    return k + gain * sum(window, line, place, [&](int64_t tap_line, int64_t tap_place) {
                 const Unbounded tap = x(tap_line, tap_place);
                 return tap * tap;
               });
  }

  template <class Term>
  NL_INLINE Unbounded sum(Window taps, int64_t line, int64_t place, Term term) const {
    const int64_t end_line = std::min(line + taps.across_lines.after + 1, known.lines.end);
    const int64_t end = std::min(place + taps.along_line.after * taps.step + 1, known.places.end);
    Unbounded total;
    for (line = std::max(line - taps.across_lines.before, known.lines.begin); line < end_line;
         ++line) {
      Unbounded on_line;
      for (int64_t at = place - taps.along_line.before * taps.step; at < end; at += taps.step) {
        if (at >= known.places.begin) on_line = on_line + term(line, at);
      }
      total = total + on_line;
    }
    return total;
  }
};

}  // namespace nonlin
