// Shorter ways to an activation and its first derivative, for a 16-bit result. Such an element is
// moved in half the time of a float32, and most of cpp/ops would not keep up.
//
// Coarse<Op> derives from the Op, and has members of the same meaning. An Op without one is used as
// it is. It may have `static bool suits(Params)`, and leave other parameters to the Op.
#pragma once

#include <cmath>

#include "cuda/kernels/elementwise/coarse_math.h"
#include "ops/all.h"

namespace nonlin::cuda::coarse {

template <class Op>
struct Coarse;

#define NL_COARSE(Op) \
  template <>         \
  struct Coarse<scalar::Op<V>> : scalar::Op<V>

/// A factor that moves no intermediate far toward underflow or overflow.
inline bool is_modest(double factor) {
  return std::abs(factor) >= 0x1p-16 && std::abs(factor) <= 0x1p16;
}

/// Below this, x e^x is 0.
inline constexpr double kLowest = -200;

// exponential.h

NL_COARSE(Exp) {
  NL_INLINE V value(V x) const { return exp(x); }
  NL_INLINE V first(V x) const { return exp(x); }
};

NL_COARSE(Expm1) {
  NL_INLINE V value(V x) const { return expm1(x); }
  NL_INLINE V first(V x) const { return exp(x); }
};

template <class Op>
struct CoarseElu : Op {
  using Op::Op;
  NL_INLINE V value(V x) const { return select(x > 0, this->slope * x, this->alpha * expm1(x)); }
  NL_INLINE V first(V x) const {
    return select(x > 0, this->slope, (this->alpha * root_of_exp(x)) * root_of_exp(x));
  }
};
template <>
struct Coarse<scalar::Elu<V>> : CoarseElu<scalar::Elu<V>> {
  using CoarseElu::CoarseElu;
  static bool suits(const Params& p) { return is_modest(p[0]); }
};
template <>
struct Coarse<scalar::Selu<V>> : CoarseElu<scalar::Selu<V>> {};

NL_COARSE(Celu) {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  V size, rate;

  NL_INLINE explicit Coarse(const Params& p) : Celu(p), size(p[0]), rate(1 / p[0]) {}
  static bool suits(const Params& p) { return p[0] > 0 && is_modest(p[0]); }
  NL_INLINE V value(V x) const {
    V t = min(x * rate, 0);
    return select(t > -kSmall, x * fma(t, 0.5, 1), fma(exp(t), size, -size));
  }
  NL_INLINE V first(V x) const { return exp(min(x * rate, 0)); }
  void scaled_first() = delete;
};

NL_COARSE(UnitSoftplus) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const { return softplus(x); }
  NL_INLINE V first(V x) const { return sigmoid(x); }
};

NL_COARSE(Softplus) {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  V rate, size;

  NL_INLINE explicit Coarse(const Params& p) : Softplus(p), rate(p[0]), size(1 / p[0]) {}
  static bool suits(const Params& p) { return is_modest(p[0]); }
  NL_INLINE V value(V x) const {
    V half = root_of_exp(-abs(x) * rate), e = half * half;
    return max(x, 0) +
           select(e < kSmall, (size * half) * fma(e, -0.5, 1) * half, log2(1 + e) * (size * ln2));
  }
  NL_INLINE V first(V x) const { return sigmoid(x * rate); }
};

NL_COARSE(SqrtSoftplus) {
  /// Below this, softplus is e^x.
  static constexpr double kTail = -20;
  static constexpr bool first_handles_nan = true;

  NL_INLINE V value(V x) const {
    V half = root_of_exp(-abs(x));
    return select(x < kTail, half, root(max(x, 0) + log1p(half * half)));
  }
  NL_INLINE V first(V x) const {
    Logistic logistic(x);
    V softplus = max(x, 0) + log1p(logistic.half * logistic.half);
    return select(x < kTail, 0.5 * logistic.half, logistic.times(0.5, x) * inverse_root(softplus));
  }
};

NL_COARSE(LogSigmoid) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const { return -softplus(-x); }
  NL_INLINE V first(V x) const { return sigmoid(-x); }
};

NL_COARSE(SoftRelu) {
  static constexpr bool first_handles_nan = true;
  using SoftRelu::SoftRelu;

  /// The ends are the Op's own, since the passes from y compare with them.
  NL_INLINE V value(V x) const {
    V inside = clamp(coarse::softplus(x), least, most);
    return select(x <= clip.low, least, select(x >= clip.high, most, inside));
  }
  NL_INLINE V first(V x) const { return sigmoid(x); }
  NL_INLINE V first_from_y(V y) const { return -expm1(min(-y, 0)); }
};

// logarithmic.h

NL_COARSE(Log) {
  NL_INLINE V value(V x) const { return log_near_one(x - 1, x); }
  NL_INLINE V first(V x) const { return scalar::unless_negative(x, any_inverse(abs(x))); }
};

NL_COARSE(Log1p) {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  NL_INLINE V value(V x) const { return log1p(x); }
  NL_INLINE V first(V x) const { return scalar::unless_negative(1 + x, inverse(1 + x)); }
};

NL_COARSE(Logit) {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V p) const {
    V near_half = fma(p, 4, -2);
    return select(abs(near_half) < 2 * kSmall, near_half, (log2(p) - log2(1 - p)) * ln2);
  }
  NL_INLINE V first(V p) const {
    return scalar::unless_negative(variance(p), any_inverse(abs(variance(p))));
  }
};

NL_COARSE(Log1mexp) {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return log_near_one(-exp(-x), -expm1(-x)); }
  NL_INLINE V first(V x) const {
    return scalar::unless_negative(x, exp(-x) * any_inverse(abs(expm1(-x))));
  }
};

// sigmoidal.h

NL_COARSE(Sigmoid) {
  NL_INLINE V value(V x) const { return sigmoid(x); }
  NL_INLINE V first(V x) const { return Logistic(x).root_of_slope() * Logistic(x).root_of_slope(); }
};

NL_COARSE(Tanh) {
  NL_INLINE V value(V x) const { return tanh(x); }
  NL_INLINE V first(V x) const {
    V sech = 2 * Logistic(x + x).root_of_slope();
    return sech * sech;
  }
};

NL_COARSE(ScaledTanh) {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  V steepest;

  NL_INLINE explicit Coarse(const Params& p) : ScaledTanh(p), steepest(slope.factor * b) {}
  static bool suits(const Params& p) { return is_modest(p[0]) && is_modest(p[1]); }
  NL_INLINE V value(V x) const {
    V t = slope.factor * x;
    return select(abs(t) < kSmall, steepest * x, b * tanh_of_large(t));
  }
  NL_INLINE V first(V x) const {
    V half_sech = Logistic(2 * slope.factor * x).root_of_slope();
    return (4 * steepest * half_sech) * half_sech;
  }
  void scaled_first() = delete;
  void flat() = delete;
};

NL_COARSE(Softsign) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const {
    V near = clamp(x, -0x1p100, 0x1p100);
    return near * inverse(1 + abs(near));
  }
  NL_INLINE V first(V x) const { return inverse(1 + abs(x)) * inverse(1 + abs(x)); }
};

NL_COARSE(Erf) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const {
    V u = tangent(x);
    return u * inverse_root(fma(u, u, 1));
  }
  NL_INLINE V first(V x) const { return (kPeak * root_of_exp(-x * x)) * root_of_exp(-x * x); }
};

NL_COARSE(TanhShrink) {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  NL_INLINE V value(V x) const {
    return from_fraction(x, [](V a, V b) NL_LAMBDA { return a * inverse(b); });
  }
  NL_INLINE V first(V x) const { return tanh(x) * tanh(x); }
};

// gated.h

NL_COARSE(Gelu) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const {
    V a = min(abs(x), kGeluLimit);
    return fma(a * (-1 / kGeluLift), exp2(gelu_gate_exponent(a)), max(x, -0.0));
  }
  NL_INLINE V first(V x) const {
    V a = min(abs(x), kGeluLimit), to_zero = fma(a, -1 / kGeluLift, kGeluSlopeZero / kGeluLift);
    return scalar::mirrored(x < 0, to_zero * exp2(gelu_slope_exponent(a)));
  }
};

NL_COARSE(GeluTanh) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const {
    V above = max(x, kGateIsZero);
    return Logistic(t_of(above)).times(above, x);
  }
  NL_INLINE V first(V x) const {
    V a = min(abs(x), -kGateIsZero);
    return scalar::mirrored(x < 0,
                            Logistic(t_of(a)).gate_slope(a * fma(a * a, 3 * kCubic, kLinear)));
  }
  static NL_INLINE V t_of(V x) { return x * fma(x * x, kCubic, kLinear); }
};

NL_COARSE(Silu) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const { return Logistic(x).times(max(x, kLowest), x); }
  NL_INLINE V first(V x) const {
    return scalar::mirrored(x < 0, Logistic(x).gate_slope(min(abs(x), -kLowest)));
  }
};

NL_COARSE(Swish) {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  V rate;

  NL_INLINE explicit Coarse(const Params& p) : Swish(p), rate(p[0]) {}
  static bool suits(const Params& p) { return is_modest(p[0]); }
  NL_INLINE V value(V x) const {
    V t = rate * x;
    return Logistic(t).times(select(t < kLowest, bits_and(x, -0.0), x), t);
  }
  NL_INLINE V first(V x) const { return Coarse<scalar::Silu<V>>().first(rate * x); }
};

NL_COARSE(Mish) {
  /// Above this the gate is 1.
  static constexpr double kHighest = 20;
  static constexpr bool first_handles_nan = true;

  NL_INLINE V value(V x) const {
    V half = root_of_exp(min(x, kHighest)), u = half * half;
    return max(x, kLowest) * (half * (u + 2) * inverse(fma(u, u + 2, 2))) * half;
  }
  NL_INLINE V first(V x) const {
    V t = clamp(x, kLowest, kHighest), half = root_of_exp(t), u = half * half;
    V share = inverse(fma(u, u + 2, 2));
    return half * (fma(fma(t, u, t) * share, 4, u + 2) * share) * half;
  }
};

template <template <class> class Activation>
struct CoarseActivation {
  template <class>
  using Type = Coarse<Activation<V>>;
};

template <template <class> class Activation>
struct Coarse<scalar::GatedUnit<V, Activation>>
    : scalar::GatedUnit<V, CoarseActivation<Activation>::template Type> {};

// powers.h

NL_COARSE(Sqrt) {
  NL_INLINE V value(V x) const { return root(x); }
  NL_INLINE V first(V x) const { return 0.5 * inverse_root(x + 0); }
  NL_INLINE V first_from_y(V y) const { return any_inverse(fma(y, 2, 0)); }
};

NL_COARSE(Rsqrt) {
  NL_INLINE V value(V x) const { return inverse_root(x); }
  NL_INLINE V first(V x) const { return first_from_y(inverse_root(x)); }
};

NL_COARSE(Reciprocal) {
  NL_INLINE V value(V x) const { return any_inverse(x); }
  NL_INLINE V first(V x) const { return first_from_y(any_inverse(x)); }
};

NL_COARSE(PowHalf) {
  NL_INLINE V value(V x) const { return root(base(x)); }
  NL_INLINE V first(V x) const { return 0.5 * inverse_root(base(x)); }
};

/// a x^p.
struct Monomial {
  V exponent, log_factor, factor_sign;

  NL_INLINE Monomial(double a, double p)
      : exponent(p), log_factor(std::log2(std::abs(a))), factor_sign(a < 0 ? -1 : 1) {}
  /// `power` gives the sign.
  NL_INLINE V of(V x, const scalar::RealPower<V>& power) const {
    return exp2(fma(log2(abs(x)), exponent, log_factor)) * (power.sign(x) * factor_sign);
  }
};

template <class Op>
struct CoarsePow : Op {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  Monomial term, derivative;

  NL_INLINE explicit CoarsePow(const Params& p)
      : Op(p), term(float(p[0]), float(p[1])), derivative(p[0] * p[1], float(p[1]) - 1.0) {}
  /// The exponent multiplies the logarithm's error.
  static bool suits(const Params& p) {
    return is_modest(p[0]) && is_modest(p[1]) && is_modest(p[1] - 1) && std::abs(p[1]) <= 64;
  }
  NL_INLINE V value(V x) const { return term.of(x, this->power); }
  NL_INLINE V first(V x) const { return derivative.of(x, this->power_less_one); }
  void flat() = delete;
};
template <>
struct Coarse<scalar::Pow<V>> : CoarsePow<scalar::Pow<V>> {
  using CoarsePow::CoarsePow;
};
template <>
struct Coarse<scalar::Axpb<V>> : CoarsePow<scalar::Axpb<V>> {
  V offset;

  NL_INLINE explicit Coarse(const Params& p) : CoarsePow(p), offset(p[2]) {}
  static bool suits(const Params& p) { return CoarsePow::suits(p) && is_modest(p[2]); }
  NL_INLINE V value(V x) const { return CoarsePow::value(x) + offset; }
};

// trigonometric.h

/// acos|x|, which has no branch.
NL_INLINE V acos_of_magnitude(V x) { return root(1 - abs(x)) * acos_over_root(abs(x)); }

NL_COARSE(Asin) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const {
    V far = flip_sign(std::numbers::pi / 2 - acos_of_magnitude(x), x);
    return select(abs(x) < 0.125, x * fma(x * x, 1.0 / 6, 1), far);
  }
  NL_INLINE V first(V x) const { return inverse_root(fma(-x, x, 1)); }
};

NL_COARSE(Acos) {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  NL_INLINE V value(V x) const {
    return select(x < 0, std::numbers::pi - acos_of_magnitude(x), acos_of_magnitude(x));
  }
  NL_INLINE V first(V x) const { return -inverse_root(fma(-x, x, 1)); }
};

NL_COARSE(Atan) {
  static constexpr bool first_handles_nan = true;
  NL_INLINE V value(V x) const {
    V t = select(abs(x) > 1, inverse(x), x), angle = t * atan_over_tangent(t * t);
    return select(abs(x) > 1, flip_sign(V(std::numbers::pi / 2), x) - angle, angle);
  }
  NL_INLINE V first(V x) const { return inverse(fma(x, x, 1)); }
};

#undef NL_COARSE

template <class Op>
bool suits(const Params& params) {
  if constexpr (requires { Coarse<Op>::suits(params); }) return Coarse<Op>::suits(params);
  return true;
}

}  // namespace nonlin::cuda::coarse
