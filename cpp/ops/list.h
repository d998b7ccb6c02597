// Every elementwise kernel: the name by which Python asks for it, and its struct.
#pragma once

#include "ops/lookup.h"

// clang-format off
#define NL_FOR_EACH_OP(X)                  \
  /* arithmetic.h */                       \
  X("add", Add)                            \
  X("subtract", Subtract)                  \
  X("multiply", Multiply)                  \
  X("divide", Divide)                      \
  /* two_arrays.h */                       \
  X("prelu", Prelu)                        \
  X("logaddexp", LogAddExp)                \
  X("xlogy", XLogY)                        \
  /* gated_units.h */                      \
  X("gated_silu", GatedSilu)               \
  X("gated_gelu", GatedGelu)               \
  X("gated_gelu_tanh", GatedGeluTanh)      \
  X("gated_sigmoid", GatedSigmoid)         \
  X("gate_product", GateProduct)           \
  X("lead_of_product", LeadOfProduct)      \
  X("times_rest", TimesRestOfProduct)      \
  /* linear.h */                           \
  X("identity", Identity)                  \
  X("constant", Constant)                  \
  X("scale", Scale)                        \
  X("affine", Affine)                      \
  X("ceil", Ceil)                          \
  X("floor", Floor)                        \
  X("round", RoundToEven)                  \
  X("round_away", RoundAway)               \
  /* piecewise.h */                        \
  X("relu", Relu)                          \
  X("relu6", Relu6)                        \
  X("brelu", BoundedRelu)                  \
  X("leaky_relu", LeakyRelu)               \
  X("thresholded_relu", ThresholdedRelu)   \
  X("hard_sigmoid", HardSigmoid)           \
  X("sixth_of_relu6", SixthOfRelu6)        \
  X("hard_swish", HardSwish)               \
  X("hard_shrink", HardShrink)             \
  X("softshrink", SoftShrink)              \
  X("abs", Abs)                            \
  /* exponential.h */                      \
  X("exp", Exp)                            \
  X("expm1", Expm1)                        \
  X("elu", Elu)                            \
  X("selu", Selu)                          \
  X("celu", Celu)                          \
  X("softplus", Softplus)                  \
  X("unit_softplus", UnitSoftplus)         \
  X("sqrt_softplus", SqrtSoftplus)         \
  X("logsigmoid", LogSigmoid)              \
  X("soft_relu", SoftRelu)                 \
  /* logarithmic.h */                      \
  X("log", Log)                            \
  X("log1p", Log1p)                        \
  X("logit", Logit)                        \
  X("log1mexp", Log1mexp)                  \
  /* sigmoidal.h */                        \
  X("sigmoid", Sigmoid)                    \
  X("tanh", Tanh)                          \
  X("stanh", ScaledTanh)                   \
  X("softsign", Softsign)                  \
  X("erf", Erf)                            \
  X("tanh_shrink", TanhShrink)             \
  /* gated.h */                            \
  X("gelu", Gelu)                          \
  X("gelu_tanh", GeluTanh)                 \
  X("swish", Swish)                        \
  X("silu", Silu)                          \
  X("mish", Mish)                          \
  /* powers.h */                           \
  X("square", Square)                      \
  X("squared_relu", SquaredRelu)           \
  X("cube", Cube)                          \
  X("sqrt", Sqrt)                          \
  X("rsqrt", Rsqrt)                        \
  X("reciprocal", Reciprocal)              \
  X("pow_half", PowHalf)                   \
  X("quadratic", Quadratic)                \
  X("pow", Pow)                            \
  X("axpb", Axpb)                          \
  /* trigonometric.h */                    \
  X("sin", Sin)                            \
  X("cos", Cos)                            \
  X("asin", Asin)                          \
  X("acos", Acos)                          \
  X("atan", Atan)
// clang-format on

namespace nonlin {

inline constexpr const char* kOpNames[] = {NL_FOR_EACH_OP(NL_OP_NAME)};
inline constexpr int kOpCount = std::size(kOpNames);

inline int op_index(std::string_view name) { return index_among(kOpNames, name); }

}  // namespace nonlin
