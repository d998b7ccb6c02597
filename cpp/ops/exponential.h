// exp and expm1, and the rectifiers with an exponential tail.
#pragma once

#include "math/logistic.h"
#include "math/roots.h"
#include "math/tables.h"
#include "ops/piecewise.h"

namespace nonlin::NL_ISA {

/// Max error of exp: 0.91 ULP at x = 5.1997986; f' 0.91, f'' 0.91.
template <class V>
struct Exp {
  static constexpr bool handles_nan = true, saturates = true;
  NL_INLINE V value(V x) const { return exp(x); }
  NL_INLINE V first(V x) const { return exp(x); }
  NL_INLINE V second(V x) const { return exp(x); }
  NL_INLINE Scaled<V> scaled_first(V x) const {
    return exponential(clamp(x, 0, kScaledExpLimit<V>)).scaled();
  }
  NL_INLINE Scaled<V> scaled_second(V x) const { return scaled_first(x); }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= kModerateExp; }
  NL_INLINE V first_from_y(V y) const { return y; }
  NL_INLINE V second_from_y(V) const { return 1; }
};

/// Max error of expm1: 1.56 ULP at x = 0.38711363; f' 0.91, f'' 0.91.
template <class V>
struct Expm1 {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const {
    V t = clamp_tails(x, -kNegligibleExp<V>, kExpLimit<V>);
    Scaled<V> y = exponential(t).scaled_minus_one();
    return with_sign_of(ldexp(y.mantissa, y.exponent), x);
  }
  NL_INLINE V first(V x) const { return exp(x); }
  NL_INLINE V second(V x) const { return exp(x); }
  NL_INLINE Scaled<V> scaled_first(V x) const { return Exp<V>().scaled_first(x); }
  NL_INLINE Scaled<V> scaled_second(V x) const { return scaled_first(x); }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= kModerateExp; }
};

/// For an alpha other than 0, which would make a flat part.
/// Max error of elu(1): 0.95 ULP at x = -0.3871454; f' 0.9, f'' 0.9.
template <class V>
struct Elu {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  V alpha, slope;
  Scaled<V> scaled_alpha;
  /// Whether alpha e^x vanishes about where e^x does.
  bool has_modest_alpha;

  NL_INLINE Elu(V alpha_, V slope_)
      : alpha(alpha_),
        slope(slope_),
        scaled_alpha(split_finite(alpha_)),
        has_modest_alpha(all(abs(scaled_alpha.exponent) <= 8)) {}
  NL_INLINE explicit Elu(const Params& p) : Elu(p[0], 1) {}

  NL_INLINE V value(V x) const {
    return select(x > 0, slope * x, alpha * expm1(clamp_tails(x, -kNegligibleExp<V>, 0)));
  }
  NL_INLINE V first(V x) const { return select(x > 0, slope, second(x)); }
  NL_INLINE V second(V x) const {
    if (V::has_exponent_instructions || !has_modest_alpha) return times_exp(scaled_alpha, x);
    return LiftedExp<V>(min(x, 0)).lifted * (alpha * (1 / LiftedExp<V>::lift));
  }
  NL_INLINE MaskOf<V> straight(V x) const { return x > 0; }
};

/// Max error of selu: 1.89 ULP at x = -0.15112717; f' 1.82, f'' 1.82.
template <class V>
struct Selu : Elu<V> {
  static constexpr double kScale = 1.0507009873554804934;
  static constexpr double kScaleTimesAlpha = 1.0507009873554804934L * 1.6732632423543772848L;
  NL_INLINE Selu() : Elu<V>(kScaleTimesAlpha, kScale) {}
};

/// For an alpha other than 0. With a negative one the exponential grows.
/// Max error of celu(-0.7): 2.54 ULP at x = -11.888135; f' 0.9, f'' 1.8.
template <class V>
struct Celu {
  Scaled<V> alpha;
  Wide<V> inverse;
  /// Of x without alpha's power of two: past these the value and the derivatives change no more.
  V value_reach, slope_reach;

  NL_INLINE explicit Celu(const Params& p)
      : alpha(split(V(p[0]))), inverse(V(1) / Wide<V>{alpha.mantissa, 0}) {
    slope_reach = abs(alpha.mantissa) * -kScaledExpLimit<V>;
    value_reach = select(alpha.mantissa > 0, alpha.mantissa * -kNegligibleExp<V>, slope_reach);
  }

  NL_INLINE V value(V x) const {
    V curved = (growth(x, value_reach).scaled_minus_one() * alpha).saturated();
    return select(numerator(x) > -kNegligible<V> * 2, x, curved);
  }
  NL_INLINE V first(V x) const { return select(x > 0, 1, scaled_first(x).saturated()); }
  NL_INLINE V second(V x) const { return scaled_second(x).saturated(); }
  NL_INLINE Scaled<V> scaled_first(V x) const { return growth(x, slope_reach).scaled(); }
  NL_INLINE Scaled<V> scaled_second(V x) const {
    return scaled_first(x) * Scaled<V>{inverse.high, -alpha.exponent};
  }
  NL_INLINE MaskOf<V> straight(V x) const { return x > 0; }

  NL_INLINE V numerator(V x) const { return ldexp(x, -alpha.exponent); }
  /// e^(x / alpha), whose quotient is not rounded, and is kept from where it would underflow.
  NL_INLINE Exponential<V> growth(V x, V reach) const {
    return exponential(inverse * clamp(numerator(x), reach, -kNegligible<V>));
  }
};

/// softplus with beta = 1.
/// Max error of softplus(1): 1.91 ULP at x = 0.07055804; f' 2.4, f'' 2.38.
template <class V>
struct UnitSoftplus {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const {
    return fitted_or<kSoftplus>(
        x, minus_abs(x), [&](V, V excess) NL_LAMBDA { return max(x, 0) + excess; },
        [&]() NL_LAMBDA {
          return pass_nan(x, max(x, 0) + Logistic<V>::at(abs(x)).log_sum().value());
        });
  }
  NL_INLINE V first(V x) const { return logistic(x); }
  NL_INLINE V second(V x) const { return logistic_slope(x); }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= kModerateExp; }
};

/// Max error of softplus(1.702): 2.56 ULP at x = 0.09337561; f' 2.41, f'' 3.23.
template <class V>
struct Softplus {
  Gain<V> beta;

  NL_INLINE explicit Softplus(const Params& p) : beta(p[0]) {}
  NL_INLINE V value(V x) const {
    return max(x, 0) + (Logistic<V>::at(beta, x).log_sum() / beta.parts).saturated();
  }
  NL_INLINE V first(V x) const { return Logistic<V>::at(beta, x).value(x < 0); }
  NL_INLINE V second(V x) const {
    return (Logistic<V>::at(beta, x).slope() * beta.parts).saturated();
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return beta.moderate(x); }
};

/// Max error of sqrt_softplus: 2.21 ULP at x = -1.2752707; f' 3.95, f'' 9.19.
template <class V>
struct SqrtSoftplus {
  static constexpr bool handles_nan = true;

  /// softplus(x) = lead^2 rest. For x < 0 the lead is e^(x / 2), which underflows twice as late.
  struct Factors {
    V lead, e, rest;

    NL_INLINE explicit Factors(V x) {
      V root_of_e = exp(-0.5 * abs(x), 0);
      lead = select(x < 0, root_of_e, 1);
      e = square_beside_one(root_of_e);
      V ratio = 1 - log1p_shortfall(e);
      rest = select(x < 0, ratio, fma(e, ratio, x));
    }
    NL_INLINE V slope() const { return lead * (inverse_sqrt(rest) / fma(e, 2, 2)); }
  };

  NL_INLINE V value(V x) const {
    return fitted_or<kSoftplus>(
        x, minus_abs(x), [&](V, V excess) NL_LAMBDA { return quick_sqrt(max(x, 0) + excess); },
        [&]() NL_LAMBDA {
          Factors factors(x);
          return pass_nan(x, factors.lead * quick_sqrt(factors.rest));
        });
  }
  NL_INLINE V first(V x) const { return Factors(x).slope(); }
  NL_INLINE V second(V x) const {
    Factors f(x);
    V weight = select(x < 0, 1, f.e);
    return f.slope() * (fma(weight, min(f.rest, 2 * kNegligibleExp<V>), -0.5) / (1 + f.e) / f.rest);
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= kModerateExp; }
};

/// Max error of logsigmoid: 1.91 ULP at x = -0.07055804; f' 2.4, f'' 2.38.
template <class V>
struct LogSigmoid {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return -UnitSoftplus<V>().value(-x); }
  NL_INLINE V first(V x) const { return UnitSoftplus<V>().first(-x); }
  NL_INLINE V second(V x) const { return -UnitSoftplus<V>().second(x); }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= kModerateExp; }
};

/// Max error of soft_relu(40): 1.91 ULP at x = 0.07055804; f' 2.4, f'' 2.38.
template <class V>
struct SoftRelu : UnitSoftplus<V>, ClampedOutput<V> {
  static constexpr bool saturates = true;
  BoundedRelu<V> clip;
  V least, most;

  NL_INLINE explicit SoftRelu(const Params& p)
      : ClampedOutput<V>(p), clip(-p[0], p[0]), least(softplus(-p[0])), most(softplus(p[0])) {}
  /// Rounding could take a value from just inside the ends to just outside.
  NL_INLINE V value(V x) const { return clamp(softplus(clip.value(x)), least, most); }
  NL_INLINE MaskOf<V> flat(V x) const { return clip.flat(x); }
  NL_INLINE MaskOf<V> straight(V x) const { return clip.flat(x); }
  NL_INLINE V first_from_y(V y) const { return -expm1(clamp(-y, -kNegligibleExp<V>, 0)); }
  NL_INLINE V second_from_y(V y) const { return exp(-y); }
  NL_INLINE MaskOf<V> straight_from_y(V y) const { return this->flat_from_y(y); }

  static NL_INLINE V softplus(V x) { return UnitSoftplus<V>().value(x); }
};

}  // namespace nonlin::NL_ISA
