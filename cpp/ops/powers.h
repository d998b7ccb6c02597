// Powers of x. Products and quotients are ordered so that none overflows before the result does.
#pragma once

#include "math/power.h"
#include "math/roots.h"
#include "ops/passes.h"

namespace nonlin::NL_ISA {

/// Max error of square: 0.5 ULP at x = 1.0002441; f' exact, f'' exact.
template <class V>
struct Square {
  static constexpr double degree = 2;
  static constexpr bool is_cheap = true;
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return x * x; }
  NL_INLINE V first(V x) const { return x + x; }
  NL_INLINE V second(V) const { return 2; }
};

/// Max error of squared_relu: 0.5 ULP at x = 1.0002441; f' exact, f'' exact.
template <class V>
struct SquaredRelu : Square<V> {
  NL_INLINE V value(V x) const { return Square<V>::value(max(x, 0)); }
  NL_INLINE MaskOf<V> flat(V x) const { return x <= 0; }
  NL_INLINE MaskOf<V> straight(V x) const { return x <= 0; }
};

/// Max error of pow(3), sampled: 1.29 ULP at x = -101.108826; f' 1.32, f'' 0.5.
template <class V>
struct Cube {
  static constexpr double degree = 3;
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return x * x * x; }
  NL_INLINE V first(V x) const { return 3 * x * x; }
  NL_INLINE V second(V x) const { return 6 * x; }
};

/// Max error of sqrt: 0.5 ULP at x = 1.0000001; f' 1.49, f'' 2.04.
template <class V>
struct Sqrt {
  static constexpr double degree = 0.5;
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return quick_sqrt(x); }
  /// Adding 0 turns -0 into 0.
  NL_INLINE V first(V x) const { return 0.5 * inverse_sqrt(x + 0); }
  NL_INLINE V second(V x) const { return -0.25 / x / sqrt(x); }
  NL_INLINE V first_from_y(V y) const { return 0.5 / (y + 0); }
  NL_INLINE V second_from_y(V y) const { return -0.5 / y / y; }
};

/// Max error of rsqrt: 1.49 ULP at x = 1.0061859; f' 2.04, f'' 2.88.
template <class V>
struct Rsqrt {
  static constexpr double degree = -0.5;
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return inverse_sqrt(x); }
  NL_INLINE V first(V x) const { return -0.5 / x / sqrt(x); }
  NL_INLINE V second(V x) const { return 0.75 / x / sqrt(x) / abs(x); }
  NL_INLINE V first_from_y(V y) const { return -0.5 * y * y * abs(y); }
  NL_INLINE V second_from_y(V y) const { return -1.5 * y * y; }
};

/// Max error of reciprocal: 0.5 ULP at x = 1.0006226; f' 1.9, f'' 3.43.
template <class V>
struct Reciprocal {
  static constexpr double degree = -1;
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return 1 / x; }
  NL_INLINE V first(V x) const { return first_from_y(1 / x); }
  NL_INLINE V second(V x) const {
    V y = 1 / x;
    return 2 * y * y * y;
  }
  NL_INLINE V first_from_y(V y) const { return -y * y; }
  NL_INLINE V second_from_y(V y) const { return -2 * y; }
};

/// pow(x, 0.5), which unlike sqrt takes -0 as 0 and -infinity as infinity.
/// Max error of pow(0.5), sampled: 0.5 ULP at x = 3.4028235e+38; f' 1.49, f'' 2.
template <class V>
struct PowHalf {
  static constexpr double degree = 0.5;
  NL_INLINE V value(V x) const { return quick_sqrt(base(x)); }
  NL_INLINE V first(V x) const { return Sqrt<V>().first(base(x)); }
  NL_INLINE V second(V x) const { return Sqrt<V>().second(base(x)); }

  static NL_INLINE V base(V x) { return select(x == -V::infinity, V::infinity, x + 0); }
};

/// a x^2 + b, for an a and b that are far from underflow and overflow.
/// Max error of axpb(0.3, 2, -5), sampled: 1.37 ULP at x = 8.362184; f' 0.5, f'' exact.
template <class V>
struct Quadratic {
  static constexpr double degree = 2;
  V a, b;

  NL_INLINE explicit Quadratic(const Params& p) : a(p[0]), b(p[1]) {}
  NL_INLINE V value(V x) const { return fma(a * x, x, b); }
  NL_INLINE V first(V x) const { return 2 * a * x; }
  NL_INLINE V second(V) const { return 2 * a; }
};

/// a x^p, for p other than 0 and 1.
/// Max error of pow(-2.7): 1.05 ULP at x = 0.0018552855; f' 1.21, f'' 1.77.
template <class V>
struct Pow {
  Scaled<V> a;
  V p;
  Scaled<V> ap;
  RealPower<V> power, power_less_one, power_less_two;
  /// Between these, |x|^p and |x|^(p - 1) are within 2^±60.
  V least, most;

  NL_INLINE explicit Pow(const Params& params)
      : a(split_finite(V(params[0]))),
        p(params[1]),
        ap(a * split(p)),
        power(p, 0),
        power_less_one(p, 1),
        power_less_two(p, 2) {
    V reach = floor(60 / (abs(p) + 1));
    least = pow2(-reach), most = moderate_reach(ap, moderate_reach(a, pow2(reach)));
  }
  NL_INLINE V value(V x) const { return power.times(a, x).saturated(); }
  NL_INLINE V first(V x) const { return slope(x).saturated(); }
  NL_INLINE Scaled<V> scaled_first(V x) const { return with_pole_at_zero(x, slope(x)); }
  NL_INLINE MaskOf<V> flat(V x) const { return a.mantissa * power.sign(x) == 0; }
  NL_INLINE V second(V x) const { return curvature(x).saturated(); }
  NL_INLINE Scaled<V> scaled_second(V x) const { return with_pole_at_zero(x, curvature(x)); }
  NL_INLINE MaskOf<V> straight(V x) const { return flat(x); }
  NL_INLINE MaskOf<V> moderate(V x) const { return (abs(x) >= least) & (abs(x) <= most); }

  NL_INLINE Scaled<V> slope(V x) const { return power_less_one.times(ap, x); }
  NL_INLINE Scaled<V> curvature(V x) const { return power_less_two.times(ap * split(p - 1), x); }
};

/// a x^p + b, for p other than 0 and 1.
/// Max error of axpb(-1.3, 0.7, 1.9): 2.83 ULP at x = 4.6738605; f' 1.16, f'' 1.35.
template <class V>
struct Axpb : Pow<V> {
  Scaled<V> b;

  NL_INLINE explicit Axpb(const Params& p) : Pow<V>(p), b(split_finite(V(p[2]))) {
    this->most = moderate_reach(b, this->most);
  }
  /// The term is added unrounded and at the larger one's scale, since b may cancel half of it.
  NL_INLINE V value(V x) const {
    Exponential<V> magnitude = this->power.magnitude(x);
    V term_exponent = magnitude.n + this->a.exponent;
    if constexpr (V::is_moderate) {
      V lead = Scaled<V>{this->a.mantissa * this->power.sign(x), term_exponent}.value();
      return fma(lead, magnitude.excess(), lead + b.value());
    }
    V exponent = max(term_exponent, b.exponent);
    V lead =
        Scaled<V>{this->a.mantissa * this->power.sign(x), term_exponent - exponent}.saturated();
    V offset = Scaled<V>{b.mantissa, b.exponent - exponent}.saturated();
    return Scaled<V>{fma(lead, magnitude.excess(), lead + offset), exponent}.saturated();
  }
};

}  // namespace nonlin::NL_ISA
